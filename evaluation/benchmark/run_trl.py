import datasets
import peft
import torch
import transformers
import trl

from benchmark.measuring import RANK, Job, token_sum


class DPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
        return dataset  # it has no other way to take ids


job = Job()
flags, lines = job.flags, job.lines()
stage, name = flags["stage"], flags["model_name_or_path"]
tokenizer, loading = transformers.AutoTokenizer.from_pretrained(name), {"dtype": job.dtype}
if "quantization_bit" in flags:
    loading["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=job.dtype,
    )
if stage == "rm":
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **loading)
    torch.nn.init.zeros_(model.score.weight)  # as llmtune's starts
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **loading)
task = "SEQ_CLS" if stage == "rm" else "CAUSAL_LM"
adapter = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type=task)
shared = {"processing_class": tokenizer, "callbacks": [job], "peft_config": None if job.is_full else adapter}
pairs = zip(lines[::2], lines[1::2], strict=False)

if stage == "rm":
    kind, config = trl.RewardTrainer, trl.RewardConfig(max_length=None, **job.arguments())
    rows = [
        {"chosen_ids": better["input_ids"], "rejected_ids": worse["input_ids"]} for better, worse in pairs
    ]
elif stage == "dpo":
    kind, config, rows = DPOTrainer, trl.DPOConfig(max_length=None, **job.arguments()), []
    for better, worse in pairs:
        start = next(place for place, label in enumerate(better["labels"]) if label != -100)
        chosen, rejected = ([label for label in each["labels"] if label != -100] for each in (better, worse))
        rows.append(
            {"prompt_ids": better["input_ids"][:start], "chosen_ids": chosen, "rejected_ids": rejected}
        )
elif stage == "grpo":
    arguments = job.arguments(flags["per_device_train_batch_size"] * flags["num_generations"])
    sampling = {"max_completion_length": flags["max_new_tokens"], "num_generations": flags["num_generations"]}
    kind, config, shared["reward_funcs"] = trl.GRPOTrainer, trl.GRPOConfig(**sampling, **arguments), token_sum
    rows = [{"prompt": tokenizer.decode(line["input_ids"])} for line in lines]
else:
    kind, config = trl.SFTTrainer, trl.SFTConfig(max_length=None, **job.arguments())
    rows = [{"input_ids": line["input_ids"], "labels": line["labels"]} for line in lines]

transformers.set_seed(config.seed)
trainer = kind(model=model, args=config, train_dataset=datasets.Dataset.from_list(rows), **shared)
trainer.train()
trainer.save_model()
