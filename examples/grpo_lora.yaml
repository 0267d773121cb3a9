# GRPO against the reward model and a function, after sft_lora.yaml and rm_lora.yaml.
stage: grpo
model_name_or_path: runs/keeper-sft
reward_model: runs/keeper-rm
reward_function: examples/rewards.py:brevity
reward_weights: [1, 0.05]
dataset: examples/data/keeper_prompts.txt
output_dir: runs/keeper-grpo
per_device_train_batch_size: 4
num_generations: 4
max_new_tokens: 32
grpo_kl_coef: 0.05
