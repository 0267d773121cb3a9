# A reward model that prefers the keeper's whole, polite completion. Run sft_lora.yaml first.
stage: rm
model_name_or_path: runs/keeper-sft
dataset: examples/data/keeper_pairs.jsonl
output_dir: runs/keeper-rm
learning_rate: 5.0e-4
num_train_epochs: 3
val_size: 8
