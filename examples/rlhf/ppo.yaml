# Raises the reward model's score. All of PPO's own settings are the defaults.
stage: ppo
model_name_or_path: runs/rlhf/sft
reward_model: runs/rlhf/rm
dataset: runs/rlhf/data/questions.jsonl
output_dir: runs/rlhf/ppo
max_samples: 224  # more questions win more, and cost more on ordinary chats
max_new_tokens: 48
