# Learns from the reward model's pairs directly.
stage: dpo
model_name_or_path: runs/rlhf/sft
dataset: runs/rlhf/data/pairs.jsonl
output_dir: runs/rlhf/dpo
num_train_epochs: 1
val_size: 64
