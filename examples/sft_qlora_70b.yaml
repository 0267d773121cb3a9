# QLoRA on Llama 3.3 70B, on two GPUs of 48 GB. Each holds half of the 4-bit weights.
# It needs access to the model, torch 2.13 or later, and: pip install '.[quantization]'
stage: sft
model_name_or_path: meta-llama/Llama-3.3-70B-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-70b
quantization_bit: 4
fsdp: true
num_processes: 2
cutoff_len: 4096
activation_checkpointing: true
val_size: 4
