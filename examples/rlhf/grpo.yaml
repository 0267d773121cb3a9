# Takes a quarter of the questions, because it samples eight replies to each.
stage: grpo
model_name_or_path: runs/rlhf/sft
reward_model: runs/rlhf/rm
dataset: runs/rlhf/data/questions.jsonl
output_dir: runs/rlhf/grpo
max_samples: 192
max_new_tokens: 48
