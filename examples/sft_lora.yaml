# Teaches a chat model to answer as a lighthouse keeper. Run from the top of the repository:
#   llmtune examples/sft_lora.yaml
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-sft
learning_rate: 1.0e-3
num_train_epochs: 4
val_size: 4
