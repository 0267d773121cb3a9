# Continues a base model's pretraining on a text file.
stage: pt
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: examples/data/keeper_log.txt
output_dir: runs/keeper-pt
cutoff_len: 64
per_device_train_batch_size: 2
