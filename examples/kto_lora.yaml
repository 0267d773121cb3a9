# KTO after sft_lora.yaml. Each pair becomes one desirable and one undesirable completion.
stage: kto
model_name_or_path: runs/keeper-sft
dataset: examples/data/keeper_pairs.jsonl
output_dir: runs/keeper-kto
val_size: 8
num_train_epochs: 2
