# PPO against a Python function, with the KL held near 4 nats.
stage: ppo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
reward_function: examples/rewards.py:brevity
dataset: examples/data/keeper_prompts.txt
output_dir: runs/brief-ppo
max_new_tokens: 32
num_train_epochs: 6
ppo_target: 4
