"""Stock peft, with the adapter that is exported for one record's context, is the reference."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune
from llmtune import UsageError
from llmtune.data.batches import pack
from llmtune.data.examples import TokenSequence
from reference import assert_same, curve, load_plain, mean_loss, plain_answer, saved_weights
from sweeps import sweep
from tiny import DOCUMENTED, save_model

HYPERNET = {
    "finetuning_type": "hypernet",
    "dataset": DOCUMENTED,
    "hypernet_size": 32,
    "hypernet_chunk_len": 16,
}
HYPERNET |= {"logging_steps": 1, "lora_rank": 2}
WITHOUT = [{"prompt": record["prompt"], "response": record["response"]} for record in DOCUMENTED]


@pytest.fixture
def for_context(export, tmp_path):
    def make(run, record, **flags):
        (file := tmp_path / "context.txt").write_text(record["context"])
        return export(run, context=file, **flags)

    return make


def sequences(lines):
    return [(line["input_ids"], line["labels"]) for line in lines]


def test_it_starts_without_effect_and_trains_nothing_else(train, dump, chat_model):
    lines = dump(DOCUMENTED, **{name: HYPERNET[name] for name in HYPERNET if name != "dataset"})
    assert sequences(lines) == sequences(dump(WITHOUT))
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    for line, record in zip(lines, DOCUMENTED, strict=True):
        assert all(chunk[0] == tokenizer.bos_token_id and len(chunk) <= 16 for chunk in line["context"])
        assert (
            tokenizer.decode([token for chunk in line["context"] for token in chunk[1:]]) == record["context"]
        )
    result = train(**HYPERNET, per_device_train_batch_size=len(DOCUMENTED), num_train_epochs=3)
    base = AutoModelForCausalLM.from_pretrained(chat_model)
    first, *_, last = curve(result.history)
    assert last < first == pytest.approx(mean_loss(base, sequences(lines)).item(), abs=1e-5)
    assert all(
        name.startswith("hypernet.") == weight.requires_grad
        for name, weight in result.model.named_parameters()
    )
    assert_same(result.model, base)


@pytest.mark.parametrize("family", sweep(["llama", "gpt2", "lfm2"], quick=["llama"]))
def test_a_batch_equals_each_record_under_its_own_peft_adapter(
    family, train, dump, for_context, evaluate, predict, tmp_path
):
    base = save_model(tmp_path / "base", family)
    result = train(**HYPERNET, model_name_or_path=base, num_train_epochs=3, eval_dataset={"own": DOCUMENTED})
    run, tokenizer = result.output_dir, AutoTokenizer.from_pretrained(base)
    models = [load_plain(for_context(run, record, export_format="peft")) for record in DOCUMENTED]
    assert (
        len({adapted.active_peft_config.r for adapted in models}) > 1
    )  # the contexts differ in their chunks
    lines = sequences(dump(WITHOUT, model_name_or_path=base))
    items = evaluate(run, "loss", DOCUMENTED)["items"]
    losses = [mean_loss(model, [line]).item() for model, line in zip(models, lines, strict=True)]
    assert [item["loss_sum"] / item["tokens"] for item in items] == pytest.approx(losses, abs=1e-4)
    tokens = sum(item["tokens"] for item in items)
    assert result.metrics["eval_own_loss"] == pytest.approx(
        sum(item["loss_sum"] for item in items) / tokens, abs=1e-4
    )
    assert result.metrics["eval_own_token_accuracy"] == pytest.approx(
        sum(item["right"] for item in items) / tokens
    )
    chats = [[{"role": "user", "content": record["prompt"]}] for record in DOCUMENTED]
    replies = [plain_answer(model, tokenizer, chat) for model, chat in zip(models, chats, strict=True)]
    assert [line["prediction"] for line in predict(run, DOCUMENTED, max_new_tokens=8)] == replies
    assert_same(load_plain(for_context(run, DOCUMENTED[-1])), models[-1])
    assert (
        llmtune.load(run, context=tmp_path / "context.txt", bf16=False).chat(chats[-1], max_new_tokens=8)
        == replies[-1]
    )


@pytest.mark.parametrize("stage", ["sft", "distill"])
def test_batching_checkpointing_and_resuming_change_nothing(stage, train):
    flags = HYPERNET | {
        "stage": stage,
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,
    }
    baseline = train(**flags)
    for changes in (
        {"packing": False, "micro_batch_tokens": 8},
        {"activation_checkpointing": True},
        {"resume_from_checkpoint": str(baseline.output_dir / "checkpoint-2")},
    ):
        other = train(**flags | changes)
        torch.testing.assert_close(
            saved_weights(other.output_dir), saved_weights(baseline.output_dir), atol=1e-5, rtol=0
        )
    further = train(**HYPERNET, model_name_or_path=baseline.output_dir, learning_rate=0, max_steps=1)
    torch.testing.assert_close(saved_weights(further.output_dir), saved_weights(baseline.output_dir))


@torch.no_grad()
def _kl(model, with_context, without):
    def logprobs(ids, labels):
        return model(torch.tensor([ids])).logits[0, :-1][torch.tensor(labels[1:]) != -100].log_softmax(1)

    teacher, student = (
        torch.cat([logprobs(*arguments) for arguments in side]) for side in (with_context, without)
    )
    return (teacher.exp() * (teacher - student)).sum(1).mean().item()


def test_its_teacher_is_the_same_model_with_the_context_in_the_chat(train, dump, chat_model):
    expected = _kl(
        AutoModelForCausalLM.from_pretrained(chat_model),
        sequences(dump(DOCUMENTED)),
        sequences(dump(WITHOUT)),
    )
    result = train(
        **HYPERNET, stage="distill", per_device_train_batch_size=len(DOCUMENTED), num_train_epochs=3
    )
    first, *_, last = curve(result.history)
    assert last < first == pytest.approx(expected, abs=1e-5)


def test_a_context_is_read_once_and_a_prefix_is_shared_only_under_it():
    ids, (one, other) = list(range(20)), (((1, 2), (3,)), ((4,),))
    batch = pack(
        [TokenSequence([*ids, last], [False] * 21, context) for last, context in enumerate((one, other, one))]
    )
    assert batch.input_ids.numel() == 22 + 21 and batch.contexts.chunks.input_ids.numel() == 4
    assert batch.contexts.of_tokens[batch.ends].tolist() == [0, 1, 0] and batch.contexts.owners.tolist() == [
        0,
        0,
        1,
    ]


def test_what_has_no_context_is_refused(train, export, command, chat_model, tmp_path):
    run = train(**HYPERNET, max_steps=1).output_dir
    for flags, problem in (
        (
            HYPERNET | {"dataset": [*DOCUMENTED, WITHOUT[0]]},
            f"record {len(DOCUMENTED) + 1}: there is no context",
        ),
        (HYPERNET | {"stage": "dpo"}, "is for --stage sft"),
        (HYPERNET | {"use_dora": True}, "--use_dora has no effect"),
        (HYPERNET | {"lora_target": "embed_tokens"}, "only the layers' linear modules"),
        (HYPERNET | {"model_name_or_path": run, "lora_rank": 4}, "--lora_rank must be 2"),
        ({"model_name_or_path": run}, "is a hypernetwork"),
        ({"stage": "distill", "teacher_model": run}, "--teacher_model is a hypernetwork"),
    ):
        with pytest.raises(UsageError, match=problem):
            train(**flags)
    with pytest.raises(UsageError, match="export --context FILE"):
        export(run)
    command("chat", model=run, prompt="Hello", error="as --context FILE")
    command("chat", model=run, prompt="Hello", context=tmp_path / "absent.txt", error="No such file")
    command(
        "chat", model=chat_model, prompt="Hello", context=tmp_path / "a.txt", error="--context has no effect"
    )
    command("eval", model=run, task="mmlu", error="a benchmark has no contexts")


@pytest.mark.parametrize(
    "flags", [{"quantization_bit": 4}, {"bf16": True}, {"model_name_or_path": "@sft"}], ids=str
)
def test_it_trains_and_exports_on_any_frozen_model(flags, train, sft_run, for_context):
    flags = {name: sft_run if value == "@sft" else value for name, value in flags.items()}
    result = train(**HYPERNET | flags, num_train_epochs=4, metric="label", val_size=1, max_new_tokens=2)
    first, *_, last = curve(result.history)
    assert last < first and "eval_accuracy" in result.metrics
    assert saved_weights(for_context(result.output_dir, DOCUMENTED[-1]))


def test_a_teacher_never_reads_a_part_of_a_context(settings):
    for limit in ({"max_source_length": 40}, {"cutoff_len": 40}):
        checked = llmtune.check(**settings(**HYPERNET, stage="distill", **limit))
        assert checked.dropped == 1 and "the teacher's chat is too long (record 4)" in checked.warnings[0]
