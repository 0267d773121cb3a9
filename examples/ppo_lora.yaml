# PPO against a reward model. Run sft_lora.yaml and rm_lora.yaml first.
stage: ppo
model_name_or_path: runs/keeper-sft
reward_model: runs/keeper-rm
dataset: examples/data/keeper_prompts.txt
output_dir: runs/keeper-ppo
max_new_tokens: 32
num_train_epochs: 6
val_size: 8
eval_on_start: true
eval_steps: 18
