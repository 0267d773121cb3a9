# Trains every weight of Llama 3.1 8B on eight GPUs of 80 GB. Give it chats of up to 131,072 tokens.
stage: sft
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-8b-128k
finetuning_type: full
cutoff_len: 131072
per_device_train_batch_size: 1  # a step has eight chats
num_processes: 8
fsdp: true
sequence_parallel_size: 8  # each GPU holds an eighth of a chat's tokens
