"""Times trl on one workload. Its options are those of trl's configs, and these three:

- `model_init_kwargs` go to `from_pretrained`.
- `reward_model` is the folder of the sequence classifier that PPO scores with.
- `lora_on_critic` spares PPO from training all weights of its critic.
"""

import inspect

import datasets
import peft
import torch
import transformers
import trl
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from harness.clock import Clock
from harness.device import HAS_GPU
from harness.job import LORA, receive_job, write_result
from harness.reward import token_sum

IGNORED_LABEL = -100
# torch 2.11 takes grouped heads without being told.
GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def varlen_attention(module, query, key, value, attention_mask, scaling, **kwargs):
    """Gives trl torch's own build of FlashAttention-2, for a machine without the flash-attn package.

    Rows that are padded on the right need no mask, because no real token sees the padding.
    """
    rows, _, width, _ = query.shape
    bounds, longest = kwargs.get("cu_seq_lens_q"), kwargs.get("max_length_q", width)
    if bounds is None:
        bounds = torch.arange(0, rows * width + 1, width, dtype=torch.int32, device=query.device)
    states = [state.transpose(1, 2).flatten(0, 1).to(value.dtype) for state in (query, key, value)]
    if HAS_GPU:
        causal = {"scale": scaling, "window_size": (-1, 0)}
        output = varlen_attn(*states, bounds, bounds, longest, longest, **causal, **GROUPED_HEADS)
    else:  # the kernel needs a GPU, so a rehearsal attends to one sequence at a time
        splits = (state.transpose(0, 1).split(bounds.diff().tolist(), dim=1) for state in states)
        outputs = [
            scaled_dot_product_attention(*sequence, is_causal=True, scale=scaling, enable_gqa=True)
            for sequence in zip(*splits, strict=True)
        ]
        output = torch.cat(outputs, dim=1).transpose(0, 1)
    return output.unflatten(0, (rows, width)), None


def load(model_class: type, folder: str, **kwargs: object) -> transformers.PreTrainedModel:
    dtype = torch.bfloat16 if flags["bf16"] else torch.float32
    if flags.get("quantization_bit"):
        kwargs["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return model_class.from_pretrained(folder, dtype=dtype, **model_init_kwargs, **kwargs)


def build(trainer_class: type, config, model, rows: list[dict], **kwargs: object) -> transformers.Trainer:
    lora = peft.LoraConfig(task_type="SEQ_CLS" if flags["stage"] == "rm" else "CAUSAL_LM", **LORA)
    transformers.set_seed(config.seed)
    return trainer_class(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[clock],
        peft_config=None if flags.get("finetuning_type") == "full" else lora,
        **kwargs,
    )


def pairs() -> list[tuple[dict, dict]]:
    return list(zip(sequences[::2], sequences[1::2], strict=True))


def sft_trainer() -> transformers.Trainer:
    rows = [{"input_ids": sequence["input_ids"], "labels": sequence["labels"]} for sequence in sequences]
    config = trl.SFTConfig(max_length=None, **arguments)
    return build(trl.SFTTrainer, config, load(AutoModelForCausalLM, base), rows)


def rm_trainer() -> transformers.Trainer:
    model = load(AutoModelForSequenceClassification, base, num_labels=1)
    torch.nn.init.zeros_(model.score.weight)  # as llmtune's head starts
    rows = [
        {"chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]}
        for chosen, rejected in pairs()
    ]
    return build(trl.RewardTrainer, trl.RewardConfig(max_length=None, **arguments), model, rows)


def dpo_trainer() -> transformers.Trainer:
    class PretokenizedDPOTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
            return dataset  # trl has no other way to take ids

    rows = []
    for chosen, rejected in pairs():
        start = next(index for index, label in enumerate(chosen["labels"]) if label != IGNORED_LABEL)
        rows.append(
            {
                "prompt_ids": chosen["input_ids"][:start],
                "chosen_ids": [label for label in chosen["labels"] if label != IGNORED_LABEL],
                "rejected_ids": [label for label in rejected["labels"] if label != IGNORED_LABEL],
            }
        )
    config = trl.DPOConfig(max_length=None, **arguments)
    return build(PretokenizedDPOTrainer, config, load(AutoModelForCausalLM, base), rows)


def grpo_trainer() -> transformers.Trainer:
    rows = [{"prompt": tokenizer.decode(sequence["input_ids"])} for sequence in sequences]
    assert tokenizer.encode(rows[0]["prompt"]) == sequences[0]["input_ids"]
    config = trl.GRPOConfig(
        max_completion_length=flags["max_new_tokens"], num_generations=flags["num_generations"], **arguments
    )
    return build(trl.GRPOTrainer, config, load(AutoModelForCausalLM, base), rows, reward_funcs=token_sum)


def ppo_trainer() -> transformers.Trainer:
    if trl.__version__.startswith("0."):
        from trl import PPOConfig, PPOTrainer
    else:
        from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer.padding_side = "left"
    if tokenizer.pad_token == tokenizer.eos_token:  # trl masks every pad token, even in the template
        tokenizer.pad_token = tokenizer.unk_token
    policy, classifier = load(AutoModelForCausalLM, base), arguments.pop("reward_model")
    reward_model, critic = (load(AutoModelForSequenceClassification, classifier) for _ in range(2))
    if arguments.pop("lora_on_critic", False):
        peft.get_peft_model(critic.model, peft.LoraConfig(**LORA))
    if arguments.get("use_liger_kernel"):  # this trainer does not act on that setting
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        for model in (policy, reward_model, critic):
            apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
    config = PPOConfig(
        num_ppo_epochs=flags["ppo_epochs"],
        response_length=flags["max_new_tokens"],
        temperature=flags.get("temperature", 1.0),
        stop_token="eos",
        num_sample_generations=0,
        **arguments,
    )
    rows = [{"input_ids": sequence["input_ids"]} for sequence in sequences]
    models = {"ref_model": None, "reward_model": reward_model, "value_model": critic}
    return build(PPOTrainer, config, policy, rows, eval_dataset=datasets.Dataset.from_list(rows), **models)


TRAINERS = {
    "pt": sft_trainer,
    "sft": sft_trainer,
    "rm": rm_trainer,
    "dpo": dpo_trainer,
    "grpo": grpo_trainer,
    "ppo": ppo_trainer,
}

job = receive_job()
clock = Clock(job)
flags, sequences, base = job.flags, job.sequences(), job.flags["model_name_or_path"]
arguments = job.training_arguments() | {"use_cpu": not HAS_GPU}
model_init_kwargs = arguments.pop("model_init_kwargs", {})
transformers.AttentionInterface.register("varlen", varlen_attention)
torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a new plan for every length
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
trainer = TRAINERS[flags["stage"]]()
trainer.train()
trainer.save_model(arguments["output_dir"])
write_result(clock.result() | {"trl": trl.__version__})
