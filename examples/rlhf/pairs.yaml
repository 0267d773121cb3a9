# For `llmtune predict`. Samples four replies to each question, and pairs the judge's best with its worst.
model_name_or_path: runs/rlhf/sft
dataset: runs/rlhf/data/questions.jsonl
output_file: runs/rlhf/data/pairs.jsonl
reward_function: examples/rlhf/judge.py:relevance
num_generations: 4
keep: pairs
max_new_tokens: 48
