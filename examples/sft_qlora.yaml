# LoRA on weights in 4 bits. It needs: pip install '.[quantization]'
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-qlora
quantization_bit: 4
learning_rate: 1.0e-3
val_size: 4
