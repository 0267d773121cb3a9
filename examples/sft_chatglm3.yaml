# QLoRA on ChatGLM3, with none of its own code. It downloads 12 GB, and converts them once.
# It needs: pip install '.[quantization]'
stage: sft
model_name_or_path: THUDM/chatglm3-6b
dataset: examples/data/keeper_chats.jsonl
output_dir: runs/keeper-chatglm3
quantization_bit: 4
lora_target: query_key_value
