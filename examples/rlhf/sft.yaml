# Teaches the short replies of HH-RLHF, which often dodge the question. Run prepare.py first.
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: runs/rlhf/data/chats.jsonl
output_dir: runs/rlhf/sft
num_train_epochs: 1
