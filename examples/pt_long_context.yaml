# LongLoRA: twice the model's 8,192 positions. Give it documents that are as long.
stage: pt
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: examples/data/keeper_log.txt
output_dir: runs/keeper-long
cutoff_len: 16384
rope_scaling: linear
shift_attn: true
additional_target: input_layernorm,post_attention_layernorm
