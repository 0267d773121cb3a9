"""Times trl on one work: padding-free, with flash attention and Liger, and with no checkpointing."""

import datasets
import peft
import torch
import transformers
import trl

from gpu import inputs
from gpu.clock import Clock
from gpu.job import DEVICE, HAS_GPU, Job
from gpu.works import RANK
from llmtune.data.batches import AttentionPlan
from llmtune.kernels.attention import SDPA, TORCH_FLASH, Variant


def varlen_attention(module, query, key, value, attention_mask, scaling, **others):
    """Gives trl torch's own build of FlashAttention-2, for a machine without the flash-attn package.

    Rows that are padded on the right need no mask, because no real token sees the padding.
    """
    rows, _, width, _ = query.shape
    bounds, longest = others.get("cu_seq_lens_q"), others.get("max_length_q", width)
    if bounds is None:
        bounds = torch.arange(0, rows * width + 1, width, dtype=torch.int32, device=query.device)
    lengths = [longest] if HAS_GPU else [length for length in bounds.diff().tolist() if length]
    states = (each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value))
    plan = AttentionPlan(lengths, lengths, bounds, bounds, None)
    output = (TORCH_FLASH if HAS_GPU else SDPA).run(*states, plan, Variant(scaling))
    return output.unflatten(0, (rows, width)), None


def load(kind: type) -> transformers.PreTrainedModel:
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    attention = "sdpa" if work.new_tokens else "varlen"  # generation pads on the left
    if HAS_GPU and transformers.utils.is_flash_attn_2_available():
        attention = "flash_attention_2"
    options = {"dtype": dtype, "device_map": {"": DEVICE}, "attn_implementation": attention}
    if work.bits:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return kind.from_pretrained(
        inputs.model_folder(job.folder, size, work.model, kind), use_kernels=False, **options
    )


def ppo_trainer():
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer.padding_side = "left"
    reward, critic = (load(transformers.AutoModelForSequenceClassification) for _ in range(2))
    peft.get_peft_model(critic.model, peft.LoraConfig(**adapter))  # by default it would train all of it
    sampling = {"response_length": size.scaled(work.new_tokens), "temperature": 1.0, "stop_token": "eos"}
    config = PPOConfig(num_ppo_epochs=work.steps, num_sample_generations=0, **sampling, **arguments)
    prompts = datasets.Dataset.from_list([{"input_ids": inputs.prompt_ids(each)} for each in clock.records])
    if HAS_GPU:  # this trainer does not act on `use_liger_kernel`
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        for each in (model, reward, critic):
            apply_liger_kernel_to_qwen3(model=each, fused_linear_cross_entropy=False)
    models = {"model": model, "ref_model": None, "reward_model": reward, "value_model": critic}
    return PPOTrainer(config, train_dataset=prompts, eval_dataset=prompts, **models, **shared)


job = Job()
work, size, clock = job.work, job.size, Clock(job)
transformers.AttentionInterface.register("varlen", varlen_attention)
torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a new plan for every length
model = load(transformers.AutoModelForCausalLM)
tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)

micro_batch = size.scaled(job.options["per_device_train_batch_size"])
arguments = job.options | {
    "per_device_train_batch_size": micro_batch,
    "gradient_accumulation_steps": size.scaled(work.records) * work.completions // micro_batch,
    "gradient_checkpointing": False,
    "use_liger_kernel": HAS_GPU,
    "learning_rate": 1e-5,
    "num_train_epochs": 1,
    "bf16": HAS_GPU,
    "use_cpu": not HAS_GPU,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "output_dir": str(job.folder / "peer"),
}
adapter = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
lora = peft.LoraConfig(task_type="CAUSAL_LM", **adapter)
shared = {"processing_class": tokenizer, "callbacks": [clock], "peft_config": lora}
data, in_order = datasets.Dataset.from_list(clock.records), {"train_sampling_strategy": "sequential"}
prompt, completions = inputs.prompt_ids(clock.records[0]), inputs.completion_ids(clock.records[0])

if work.stage == "sft":
    config = trl.SFTConfig(max_length=None, padding_free=True, **in_order, **arguments)
    trainer = trl.SFTTrainer(model, config, train_dataset=data, **shared)
    assert trainer.train_dataset[0]["input_ids"] == prompt + completions[0]
elif work.stage == "dpo":
    config = trl.DPOConfig(max_length=None, **in_order, **arguments)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, **shared)
    assert [trainer.train_dataset[0][f"{name}_ids"] for name in clock.records[0]] == [prompt, *completions]
elif work.stage == "grpo":
    sampling = {"max_completion_length": size.scaled(work.new_tokens), "num_generations": work.completions}
    if not HAS_GPU:  # its continuous batching would take half of the machine's memory, and has no graphs
        arguments["transformers_continuous_batching_config"] = {"num_blocks": 64, "max_batch_tokens": 256}
    config = trl.GRPOConfig(shuffle_dataset=False, **sampling, **arguments)
    trainer = trl.GRPOTrainer(model, inputs.token_sum, config, train_dataset=data, **shared)
else:
    trainer = ppo_trainer()
trainer.train()
job.write(clock.result() | {"trl": trl.__version__})
