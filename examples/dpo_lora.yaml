# DPO on the reward model's pairs, after sft_lora.yaml.
stage: dpo
model_name_or_path: runs/keeper-sft
dataset: examples/data/keeper_pairs.jsonl
output_dir: runs/keeper-dpo
val_size: 8
num_train_epochs: 2
