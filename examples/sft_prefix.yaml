# P-tuning v2: trains 16 keys and values for each layer, and none of the model's weights.
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-prefix
finetuning_type: prefix
pre_seq_len: 16
val_size: 4
