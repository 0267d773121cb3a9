"""The promises on models with recurrent layers. Padded runs use transformers' own layers and `generate`."""

import pytest
import torch

from mishaps import Crash
from reference import assert_same, curve, load_plain, saved_weights
from tiny import CHATS, PAIRS, read_records, save_model


def first_id(completion_ids):
    return [ids[0] / 100 for ids in completion_ids]


SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "logging_steps": 1}
ONLINE = {"dataset": CHATS, "reward_function": first_id, "max_new_tokens": 5}
STAGES = {
    "sft": {"finetuning_type": "full"},
    "dpo": {"dataset": PAIRS},
    "rm": {"dataset": PAIRS},
    "grpo": ONLINE | {"num_generations": 3, "per_device_train_batch_size": 2},
    "ppo": ONLINE | {"ppo_buffer_size": 1},
}
IN_CI = [("qwen3_5_text", "dpo"), ("qwen3_5_text", "grpo"), ("nemotron_h", "rm"), ("nemotron_h", "ppo")]


@pytest.mark.parametrize(
    ("family", "stage"),
    [
        pytest.param(family, stage, marks=() if (family, stage) in IN_CI else pytest.mark.matrix)
        for family in ("qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "lfm2", "falcon_h1", "mamba2")
        for stage in STAGES
    ],
)
def test_packing_checkpointing_and_resuming_change_nothing(family, stage, train, tmp_path, capsys, caplog):
    flags = (
        SGD | STAGES[stage] | {"stage": stage, "model_name_or_path": save_model(tmp_path / "model", family)}
    )
    padded = train(**flags, packing=False)
    flags |= {"activation_checkpointing": True, "save_steps": 1, "output_dir": tmp_path / "packed"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(step=2)], **flags)
    packed = train(**flags)

    assert "packed, with" in capsys.readouterr().out and "generates from padded" not in caplog.text
    for name in ("loss", "grad_norm"):
        assert curve(packed.history, name) == pytest.approx(curve(padded.history, name), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(saved_weights(packed.output_dir), saved_weights(padded.output_dir))
    if "reward_function" in flags:
        answers = [
            [line["answer"] for line in read_records(run.output_dir / "rollouts.jsonl")]
            for run in (packed, padded)
        ]
        assert answers[0] == answers[1]
    if stage != "rm":
        assert_same(load_plain(packed.output_dir), packed.model)
