# Turns a base model into a ChatML chat model by training every weight, and keeps the best epoch.
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-sft-full
finetuning_type: full
template: chatml
learning_rate: 1.0e-4
val_size: 4
load_best_model_at_end: true
save_total_limit: 1
