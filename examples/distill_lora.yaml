# The base model learns from the distribution of a tuned one, after sft_lora.yaml.
stage: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: runs/keeper-sft
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-distilled
learning_rate: 1.0e-3
