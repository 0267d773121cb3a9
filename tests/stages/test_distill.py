import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, TrainerCallback

from llmtune import UsageError
from llmtune.generation.generator import Generator
from reference import curve
from tiny import CHATS, VOCABULARY, make_tokenizer, save_model

SGD = {
    "stage": "distill",
    "finetuning_type": "full",
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 0.1,
    "per_device_train_batch_size": len(CHATS),
    "logging_steps": 1,
}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is wider than the student, caps its logits, and pads its vocabulary."""
    return save_model(
        tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=48, vocab_size=VOCABULARY + 16
    )


def step_by_hand(student, teacher, sequences, is_reverse):
    """Takes a step on one sequence at a time, with torch's own KL, and returns the loss."""
    model, other = (
        AutoModelForCausalLM.from_pretrained(each, attn_implementation="eager") for each in (student, teacher)
    )
    kls = []
    for ids, mask in sequences:
        own, taught = (
            torch.distributions.Categorical(
                logits=each(torch.tensor([ids])).logits[0, :-1, :VOCABULARY][torch.tensor(mask[1:])]
            )
            for each in (model, other)
        )
        kls.append(torch.distributions.kl_divergence(*((own, taught) if is_reverse else (taught, own))))
    (loss := torch.cat(kls).mean()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.item(), model


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", {"distill_loss": "reverse", "micro_batch_tokens": 60}),
        ("granite", {"packing": False}),
    ],
    ids=str,
)
def test_a_step_equals_a_plain_loop(family, flags, teacher, train, dump, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.kernels.divergence._LOGITS_AT_ONCE", 7 * VOCABULARY)
    student = save_model(tmp_path / "student", family)
    sequences = [(line["input_ids"], [each != -100 for each in line["labels"]]) for line in dump(CHATS)]
    loss, model = step_by_hand(student, teacher, sequences, "distill_loss" in flags)
    result = train(model_name_or_path=student, teacher_model=teacher, **SGD | flags)
    assert curve(result.history) == pytest.approx([loss], rel=1e-5)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


def test_on_its_own_samples_the_student_follows_the_reverse_kl(teacher, chat_model, train, monkeypatch):
    sequences, generate = [], Generator.generate

    def noting(self, prompts, *rest):
        sampled = generate(self, prompts, *rest)
        sequences.extend(
            (start + ids, [False] * len(start) + [True] * len(ids))
            for start, ids in zip(prompts, sampled, strict=True)
        )
        return sampled

    monkeypatch.setattr(Generator, "generate", noting)
    prompts = [{"prompt": row["messages"][0]["content"]} for row in CHATS]
    result = train(teacher_model=teacher, dataset=prompts, distill_on="samples", max_new_tokens=5, **SGD)
    loss, model = step_by_hand(chat_model, teacher, sequences, is_reverse=True)
    assert len(sequences) == len(CHATS) and curve(result.history) == pytest.approx([loss], rel=1e-5)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "flags", [{}, {"lora_target": "lm_head,q_proj"}, {"teacher_model_quantization_bit": 4}], ids=str
)
def test_an_adapter_comes_closer_to_the_teacher(flags, train, sft_run):
    result = train(
        stage="distill", teacher_model=sft_run, eval_dataset=CHATS, eval_on_start=True, max_steps=8, **flags
    )
    first, *_, last = curve(result.history, "eval_loss")
    assert 0 < last < 0.8 * first


def test_a_model_has_nothing_to_learn_from_itself(train, chat_model):
    assert curve(train(stage="distill", teacher_model=chat_model, max_steps=1).history)[0] < 1e-6


def test_a_micro_batchs_logits_are_never_whole(teacher, train, monkeypatch):
    monkeypatch.setattr("llmtune.kernels.divergence._LOGITS_AT_ONCE", 8 * (VOCABULARY + 16))
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "softmax" in str(function) and result.shape[-1] == VOCABULARY:
                rows.append(result.numel() // VOCABULARY)
            return result

    class InSteps(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.watch = Watch().__enter__()

        def on_step_end(self, *_, **__):
            self.watch.__exit__(None, None, None)

    train([InSteps()], teacher_model=teacher, **SGD)
    assert max(rows) == 8 and sum(rows) > 200


def test_mistakes_are_named(train, teacher, rm_run, tmp_path):
    other = save_model(tmp_path / "other")
    make_tokenizer().train_new_from_iterator(["some other words"], 300).save_pretrained(other)
    short = save_model(tmp_path / "short", max_position_embeddings=64)
    for message, flags in {
        "needs --teacher_model": {},
        "has another vocabulary than the student": {"teacher_model": other},
        "is a reward model": {"teacher_model": rm_run},
        "has only 64 positions": {"teacher_model": short},
        "or add --distill_on samples": {"teacher_model": teacher, "max_new_tokens": 4},
    }.items():
        with pytest.raises(UsageError, match=message):
            train(stage="distill", **flags)
