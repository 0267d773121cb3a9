from importlib.resources import files

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import llmtune
from llmtune import UsageError
from llmtune.generation.generator import Generator
from llmtune.models.wrapper import ModelWrapper
from reference import curve
from tiny import CHATS, EOS, VOCABULARY, chat, make_tokenizer, save_model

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
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for folder in (student, teacher)
    )
    kls = []
    for ids, mask in sequences:
        learnt, taught = (
            torch.distributions.Categorical(
                logits=lm(torch.tensor([ids])).logits[0, :-1, :VOCABULARY][torch.tensor(mask[1:])]
            )
            for lm in (model, other)
        )
        kls.append(torch.distributions.kl_divergence(*((learnt, taught) if is_reverse else (taught, learnt))))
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
    monkeypatch.setattr("llmtune.models.output._LOGITS_AT_ONCE", 7 * VOCABULARY)
    student = save_model(tmp_path / "student", family)
    sequences = [(line["input_ids"], [label != -100 for label in line["labels"]]) for line in dump(CHATS)]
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


@pytest.fixture(scope="module")
def teacher_of_another_format(tmp_path_factory):
    """Its completions end in EOS, and the student's in ChatML's end token."""
    flags = {
        "template": "default",
        "system_prompt": "Be wise.",
        "source_prefix": "Q: ",
        "use_cpu": True,
        "bf16": False,
    }
    folder = tmp_path_factory.mktemp("other-format")
    return llmtune.train(
        model=save_model(folder / "base", template=None, eos=EOS, hidden_size=48),
        dataset=CHATS,
        output_dir=folder / "run",
        cache_dir=folder,
        finetuning_type="full",
        **flags,
    ).output_dir


def kl_by_hand(student, teacher, completions, is_reverse, student_system, opening=""):
    """Each model gets the prompt that its own server would build. A completion is its prompt and its ids."""
    models = [
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for folder in (student, teacher)
    ]
    tokenizers = [AutoTokenizer.from_pretrained(folder) for folder in (student, teacher)]
    ends = tokenizers[0].convert_tokens_to_ids([tokenizer.eos_token for tokenizer in tokenizers])
    kls = []
    for messages, ids in completions:
        system = [] if messages[0]["role"] == "system" else [{"role": "system", "content": student_system}]
        logits = []
        for model, tokenizer, context, extra in zip(
            models, tokenizers, (system + messages, messages), ("", opening), strict=True
        ):
            prompt = tokenizer.apply_chat_template(context, add_generation_prompt=True, return_dict=False)
            prompt += tokenizer.encode(extra, add_special_tokens=False)
            logits.append(model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1, :VOCABULARY])
        logits[1][:, ends] = logits[1][:, ends[::-1]]
        distributions = [torch.distributions.Categorical(logits=rows) for rows in logits]
        kls.append(torch.distributions.kl_divergence(*distributions[:: 1 if is_reverse else -1]))
    return torch.cat(kls).mean().item()


def completions_of(records):
    tokenizer = make_tokenizer()
    return [
        (
            record["messages"][:index],
            [*tokenizer.encode(message["content"], add_special_tokens=False), tokenizer.eos_token_id],
        )
        for record in records
        for index, message in enumerate(record["messages"])
        if message["role"] == "assistant"
    ]


RECORDS = [chat("Late?", "Yes.", "Why?", "Fog."), chat("Early?", "No.", system="Be kind.")]


def test_the_teacher_reads_the_data_in_its_own_format(teacher_of_another_format, chat_model, train):
    result = train(teacher_model=teacher_of_another_format, dataset=RECORDS, system_prompt="Be quick.", **SGD)
    loss = kl_by_hand(chat_model, teacher_of_another_format, completions_of(RECORDS), False, "Be quick.")
    assert curve(result.history) == pytest.approx([loss], rel=1e-4)


def test_the_teacher_reads_the_samples_in_its_own_format(
    teacher_of_another_format, chat_model, train, monkeypatch
):
    sampled, generate = {}, Generator.generate

    def noting(self, prompts, *rest):
        completions = generate(self, prompts, *rest)
        sampled.update(zip(make_tokenizer().decode(prompts), completions, strict=True))
        return completions

    monkeypatch.setattr(Generator, "generate", noting)
    flags = {"distill_on": "samples", "max_new_tokens": 5, "system_prompt": "Be quick."}
    result = train(teacher_model=teacher_of_another_format, dataset=RECORDS, **flags, **SGD)
    prompts = [record["messages"][:-1] for record in RECORDS]
    completions = [
        (chat, ids) for chat in prompts for text, ids in sampled.items() if chat[-1]["content"] in text
    ]
    loss = kl_by_hand(chat_model, teacher_of_another_format, completions, True, "Be quick.")
    assert len(completions) == 2 and curve(result.history) == pytest.approx([loss], rel=1e-4)


def test_a_teacher_that_reasons_is_given_its_empty_block(chat_model, train, tmp_path):
    """Qwen3's template also rewrites earlier turns, so one chat becomes several sequences for the teacher."""
    template = (files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    teacher = save_model(tmp_path / "teacher", template=template, hidden_size=48)
    result = train(teacher_model=teacher, dataset=RECORDS, system_prompt="Be quick.", **SGD)
    opening = "<think>\n\n</think>\n\n"
    loss = kl_by_hand(chat_model, teacher, completions_of(RECORDS), False, "Be quick.", opening)
    assert curve(result.history) == pytest.approx([loss], rel=1e-4)


def test_a_cut_chat_keeps_its_targets_in_line(teacher_of_another_format, chat_model, train, dump):
    flags = {"system_prompt": "Be quick."}
    flags["cutoff_len"] = len(dump(RECORDS[:1], **flags)[0]["input_ids"]) - 3
    result = train(teacher_model=teacher_of_another_format, dataset=RECORDS[:1], **flags, **SGD)
    first, (messages, ids) = completions_of(RECORDS[:1])
    loss = kl_by_hand(
        chat_model, teacher_of_another_format, [first, (messages, ids[:-2])], False, "Be quick."
    )
    assert curve(result.history) == pytest.approx([loss], rel=1e-4)


def test_a_hypernetworks_teacher_reads_the_context_in_its_own_format(
    teacher_of_another_format, train, monkeypatch
):
    texts, hidden_states = [], ModelWrapper.hidden_states

    def noting(self, examples, budget):
        texts.extend(make_tokenizer().decode(example.sequences[0].ids) for example in examples)
        return hidden_states(self, examples, budget)

    monkeypatch.setattr(ModelWrapper, "hidden_states", noting)
    records = [{"prompt": "Late?", "context": "Fog.", "completion": "Yes."}]
    train(
        stage="distill", finetuning_type="hypernet", teacher_model=teacher_of_another_format, dataset=records
    )
    tokenizer = AutoTokenizer.from_pretrained(teacher_of_another_format)
    served = tokenizer.apply_chat_template(chat("Late?\nFog.", "Yes.")["messages"], tokenize=False)
    assert set(texts) == {served.rstrip()} and "Be wise." in served


def test_a_model_has_nothing_to_learn_from_itself(train, chat_model):
    assert curve(train(stage="distill", teacher_model=chat_model, max_steps=1).history)[0] < 1e-6


def test_a_micro_batchs_logits_are_never_whole(teacher, train, monkeypatch):
    monkeypatch.setattr("llmtune.models.output._LOGITS_AT_ONCE", 8 * (VOCABULARY + 16))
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
