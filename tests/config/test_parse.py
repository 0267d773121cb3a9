import pytest

from llmtune import UsageError
from llmtune.config.parse import parse_settings


def parse(**settings):
    return parse_settings({"model_name_or_path": "model", "dataset": "data.json", **settings})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"lora_r": "4"}, {"lora_rank": 4}),
        ({"block_size": 64}, {"cutoff_len": 64}),
        ({"max_train_samples": 5}, {"max_samples": 5}),
        ({"train_on_inputs": "true"}, {"train_on_prompt": True}),
        ({"checkpoint_dir": "adapter"}, {"adapter_name_or_path": "adapter"}),
        ({"warmup_ratio": "0.1"}, {"warmup_steps": 0.1}),
        ({"evaluation_strategy": False}, {"eval_strategy": "no"}),
        ({"gradient_checkpointing": True}, {"activation_checkpointing": True}),
        ({"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}),
        ({"save_safetensors": True}, {}),
        ({"learning-rate": "1e-4"}, {"learning_rate": 0.0001}),
    ],
    ids=str,
)
def test_other_spellings_are_translated(old, new):
    assert parse(**old) == parse(**new)
    assert (parse(**old) != parse()) == bool(new)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"lora_rnak": 4}, r"no option --lora_rnak\. Did you mean --lora_rank\?"),
        ({"learing_rate": 1}, "Did you mean --learning_rate"),
        ({"lr_scheduler_type": "cosin"}, "Did you mean cosine"),
        ({"lora_rank": "many"}, "--lora_rank cannot be 'many'"),
        ({"learning_rate": "nan"}, "--learning_rate cannot be 'nan'"),
        ({"per_device_train_batch_size": 0}, "must be positive"),
        ({"lora_r": 4, "lora_rank": 8}, "are one setting"),
        ({"dataset": None}, "--dataset is required"),
        (
            {"finetuning_type": "full", "lora_rank": 4},
            "--lora_rank has no effect with --finetuning_type full",
        ),
        ({"stage": "pt", "template": "chatml"}, "--template has no effect with --stage pt"),
        ({"wandb_tags": "a"}, "no effect without --report_to wandb"),
        ({"label_smoothing_factor": 0.1}, "--label_smoothing_factor is not supported"),
        (
            {"stage": "pt", "train_from_scratch": True, "finetuning_type": "lora"},
            "needs --finetuning_type full",
        ),
    ],
    ids=str,
)
def test_mistakes_are_named(settings, error):
    with pytest.raises(UsageError, match=error):
        parse(**settings)
