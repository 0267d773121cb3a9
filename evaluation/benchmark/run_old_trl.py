import datasets
import peft
import transformers
import trl

from benchmark.measuring import RANK, Job

job = Job()
flags, adapts_critic = job.flags, job.options.pop("adapts_critic", False)
tokenizer = transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"], padding_side="left")
# trl masks every pad token, so that may not be one of the template's.
tokenizer.pad_token = tokenizer.unk_token
policy = transformers.AutoModelForCausalLM.from_pretrained(flags["model_name_or_path"], dtype=job.dtype)
reward, critic = (
    transformers.AutoModelForSequenceClassification.from_pretrained(job.classifier, dtype=job.dtype)
    for _ in range(2)
)
adapter = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
if adapts_critic:  # it has no shared critic, and by default trains all of a second model
    peft.get_peft_model(critic.model, peft.LoraConfig(**adapter))
config = trl.PPOConfig(
    num_ppo_epochs=flags["ppo_epochs"],
    response_length=flags["max_new_tokens"],
    temperature=flags["temperature"],
    stop_token="eos",
    num_sample_generations=0,
    **job.arguments(),
)
prompts = datasets.Dataset.from_list([{"input_ids": line["input_ids"]} for line in job.lines()])
trainer = trl.PPOTrainer(
    config,
    tokenizer,
    policy,
    ref_model=None,
    reward_model=reward,
    train_dataset=prompts,
    value_model=critic,
    eval_dataset=prompts,
    callbacks=[job],
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **adapter),
)
trainer.train()
trainer.save_model(job.output_dir)
