# Trains the last two layers' MLPs, and nothing else.
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-freeze
finetuning_type: freeze
freeze_trainable_layers: 2
freeze_trainable_modules: mlp
learning_rate: 1.0e-3
val_size: 4
