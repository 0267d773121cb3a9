# Learns the judge's preferences from the pairs alone.
stage: rm
model_name_or_path: runs/rlhf/sft
dataset: runs/rlhf/data/pairs.jsonl
output_dir: runs/rlhf/rm
num_train_epochs: 1
val_size: 64
