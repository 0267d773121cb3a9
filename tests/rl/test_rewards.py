"""Each kind of reward, checked on the answers that a run keeps."""

import asyncio
import shutil
import signal
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    BertTokenizer,
    TrainerState,
)

from llmtune import UsageError
from processes import as_flags, finish, start
from reference import curve, plain_scores
from tiny import PAIRS, chat, make_model, make_tokenizer, read_records, write_records

QUESTIONS = [{"prompt": text} for text in ("Hi", "Name a colour.", "Why is the sea so very salty?", "Count.")]


def kept(result):
    lines = read_records(result.output_dir / "rollouts.jsonl")
    assert len(lines) == 4
    return [chat(line["prompt"], line["answer"])["messages"] for line in lines], [
        line["reward"] for line in lines
    ]


@pytest.mark.parametrize(
    ("policy_flags", "reward_flags", "where"),
    [
        ({}, {}, "on the policy's weights"),
        ({"template": "chatml"}, {}, "on the policy's weights"),
        ({"finetuning_type": "full"}, {}, "on the policy's weights"),
        ({}, {"finetuning_type": "full"}, "a separate model"),
        ({"template": "chatml"}, {"template": "default", "model_name_or_path": "base"}, "a separate model"),
        ({"finetuning_type": "full"}, {"model_name_or_path": "base"}, "a separate model"),
    ],
    ids=str,
)
def test_an_rm_run_gives_its_own_scores(policy_flags, reward_flags, where, ppo, train, base_model, capsys):
    policy = train(model_name_or_path=base_model, **policy_flags).output_dir
    start = base_model if "model_name_or_path" in reward_flags else policy
    reward = train(stage="rm", dataset=PAIRS, **reward_flags | {"model_name_or_path": start}).output_dir
    chats, rewards = kept(ppo(model_name_or_path=policy, reward_model=reward, dataset=QUESTIONS))
    assert f"{reward}, {where}" in capsys.readouterr().out
    assert rewards == pytest.approx(plain_scores(reward, chats).tolist(), abs=1e-4)


def test_a_reward_model_without_its_head_is_refused(ppo, rm_run, sft_run, tmp_path):
    broken = shutil.copytree(rm_run, tmp_path / "broken")
    (broken / "value_head.safetensors").unlink()
    with pytest.raises(UsageError, match=r"has lost its head, value_head\.safetensors"):
        ppo(reward_model=broken)
    for other in (sft_run, ppo().output_dir):
        with pytest.raises(UsageError, match="has no reward head"):
            ppo(reward_model=other)


@pytest.fixture
def bert(tmp_path):
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz.?"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(["BAD", "DULL", "GOOD"]))
    config = BertConfig(
        vocab_size=len(words), id2label=labels, initializer_range=0.5, max_position_embeddings=24, **sizes
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "bert")
    return model, tokenizer, tmp_path / "bert"


@pytest.mark.parametrize("label", ["good", 2])
def test_a_classifier_with_another_tokenizer_gives_log_odds(label, ppo, bert, caplog):
    model, tokenizer, folder = bert
    chats, rewards = kept(ppo(reward_model=folder, reward_label=label, dataset=QUESTIONS))
    tokenizer.truncation_side = "left"
    for (question, answer), reward in zip(chats, rewards, strict=True):
        text = f"{question['content']}\n\n{answer['content']}"
        inputs = tokenizer(text, truncation=True, max_length=24, return_tensors="pt")
        assert reward == pytest.approx(model(**inputs).logits.softmax(1)[0, 2].logit().item(), abs=1e-4)
    assert "sees only the end" in caplog.text


def test_a_classifiers_adapter_is_exported_with_all_its_classes(bert, export, tmp_path):
    _, tokenizer, folder = bert
    lora = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(folder), lora).eval()
    model.classifier.weight.data.normal_()
    model.save_pretrained(tmp_path / "adapter")
    exported = AutoModelForSequenceClassification.from_pretrained(export(tmp_path / "adapter"))
    inputs = tokenizer("why not?", return_tensors="pt")
    torch.testing.assert_close(exported(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("label", [None, "great"])
def test_a_classifiers_label_is_never_guessed(label, ppo, bert):
    with pytest.raises(UsageError, match="has: BAD, DULL, GOOD"):
        ppo(reward_model=bert[2], reward_label=label)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_decoder_classifier_reads_its_chat_template(is_adapter, ppo, chat_model, tmp_path):
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(chat_model, num_labels=1),
        make_tokenizer(),
    )
    if is_adapter:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "reward")
    chats, rewards = kept(ppo(reward_model=tmp_path / "reward", dataset=QUESTIONS))
    expected = [
        model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()
        for messages in chats
    ]
    assert rewards == pytest.approx(expected, abs=1e-4)


def test_a_classifier_without_its_head_is_refused(ppo, tmp_path):
    model = make_model(num_labels=1)
    model.save_pretrained(tmp_path / "reward")
    model.config.architectures = ["LlamaForSequenceClassification"]
    for part in (model.config, make_tokenizer()):
        part.save_pretrained(tmp_path / "reward")
    with pytest.raises(UsageError, match=r"such as score\.weight"):
        ppo(reward_model=tmp_path / "reward")


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_function_is_called_as_trl_calls_it(as_messages, ppo):
    calls = []

    def reward(prompts, completions, completion_ids, Answer, trainer_state, log_metric, log_extra, **others):
        calls.append((prompts, completions, completion_ids, Answer, trainer_state, others))
        log_metric("sum", sum(Answer))
        log_extra("wanted", Answer)
        return torch.tensor(Answer)

    wrap = (
        (lambda role, text: [{"role": role, "content": text}]) if as_messages else (lambda role, text: text)
    )
    rows = [{"prompt": wrap("user", "?" * number), "Answer": number} for number in (1, 2, 3, 4)]
    result = ppo(reward_model=None, reward_function=reward, dataset=rows)
    ((prompts, completions, ids, numbers, state, others),) = calls
    assert prompts == [wrap("user", "?" * number) for number in numbers]
    assert completions == [
        wrap("assistant", text) for text in result.tokenizer.decode(ids, skip_special_tokens=True)
    ]
    assert isinstance(state, TrainerState) and not others
    assert (curve(result.history, "reward")[0], curve(result.history, "sum")[0]) == (2.5, 10)
    assert all(
        line["wanted"] == line["reward"] for line in read_records(result.output_dir / "rollouts.jsonl")
    )


def test_a_function_from_a_file_adds_to_a_reward_model(ppo, tmp_path):
    (tmp_path / "own.py").write_text("async def ten(completions):\n    return [10] * len(completions)\n")
    alone, both = (ppo(reward_function=function).history for function in (None, f"{tmp_path}/own.py:ten"))
    assert curve(both, "reward")[0] == pytest.approx(curve(alone, "reward")[0] + 10)


@pytest.mark.parametrize(
    ("body", "name", "error"),
    [
        (
            "[float('nan')] * len(completions)",
            "reward",
            "is nan, not a finite number, for the completion .* of record",
        ),
        ("[None] * len(completions)", "reward", "not a finite number"),
        ("[1.0]", "reward", "returned 1 rewards for 4 completions"),
        ("1.0", "reward", "must return a list of numbers"),
        ("1 / 0", "reward", r"ZeroDivisionError: division by zero \(.*own\.py, line 2\)"),
        ("(", "reward", "cannot import .*SyntaxError"),
        ("[]", "rewrad", "has no class or function rewrad. Did you mean reward"),
    ],
)
@pytest.mark.slow
def test_a_bad_function_stops_the_run_with_its_cause(body, name, error, ppo, tmp_path):
    (tmp_path / "own.py").write_text(f"def reward(completions, **_):\n    return {body}\n")
    with pytest.raises(UsageError, match=error):
        ppo(reward_model=None, reward_function=f"{tmp_path}/own.py:{name}")


@pytest.mark.slow
def test_a_failure_on_another_rank_is_reported_too(ppo, launch, tmp_path):
    code = "import os\nreward = lambda completions: [1 / (1 - int(os.environ['RANK']))] * len(completions)"
    (tmp_path / "own.py").write_text(code)
    run = ppo(run=launch, reward_function=f"{tmp_path}/own.py:reward", error="failed: ZeroDivisionError")
    assert not list(run.glob("*.safetensors"))


ONLINE = {"stage": "grpo", "max_new_tokens": 2, "num_generations": 2}


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_async_rewards_share_one_event_loop(in_a_notebook, train):
    limit = asyncio.Semaphore(1)

    async def one(number):
        async with limit:
            await asyncio.sleep(0)
            return number

    async def judged(completions):
        return await asyncio.gather(*map(one, range(len(completions))))

    async def cell():
        return train(reward_function=judged, **ONLINE)

    result = asyncio.run(cell()) if in_a_notebook else train(reward_function=judged, **ONLINE)
    assert curve(result.history, "reward") == [3.5, 3.5]


@pytest.mark.parametrize(("mishap", "error"), [(sys.exit, r"sys\.exit"), (None, "--reward_timeout")])
def test_an_async_reward_that_exits_or_hangs_leaves_the_loop_working(mishap, error, train):
    async def reward(completions):
        await (mishap() if mishap else asyncio.Event().wait())

    async def sound(completions):
        return range(len(completions))

    with pytest.raises(UsageError, match=error):
        train(reward_function=reward, reward_timeout=0.5, **ONLINE)
    assert train(reward_function=sound, **ONLINE).steps == 2


def test_a_reward_may_use_alarms_under_a_timeout(train):
    def graded(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # which only the main thread may
        return [signal.alarm(0) for _ in completions]

    async def awaited(completions):
        return graded(completions)

    assert curve(train(reward_function=[graded, awaited], reward_timeout=60, **ONLINE).history, "reward") == [
        0,
        0,
    ]


@pytest.mark.slow
def test_sigterm_ends_a_process_whose_rewards_threads_hang(settings, tmp_path):
    (tmp_path / "judge.py").write_text(
        "import concurrent.futures, os, threading\n"
        "def reward(completions, trainer_state):\n"
        "    if trainer_state.global_step:\n"
        "        os.kill(os.getppid(), 15)\n"
        "        with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "            pool.submit(threading.Event().wait).result()\n"
        "    return range(len(completions))\n"
    )
    flags = settings(reward_function=f"{tmp_path}/judge.py:reward", cache_dir=tmp_path, **ONLINE)
    done = finish(start("-m", "llmtune", *as_flags(flags)))
    assert done.returncode == 143 and (flags["output_dir"] / "checkpoint-1").is_dir(), done.stderr


def test_rewards_are_logged_under_their_functions_names(train):
    def low(completions):
        return [1] * len(completions)

    def high(completions):
        return [5] * len(completions)

    result = train(reward_function=[low, high], **ONLINE)
    logs = result.history[0]
    assert [logs[name] for name in ("rewards/low/mean", "rewards/high/mean", "reward")] == [1, 5, 6]
    assert read_records(result.output_dir / "rollouts.jsonl")[0]["rewards"] == {"low": 1, "high": 5}


@pytest.mark.slow
def test_check_calls_each_function_once_on_a_real_record(command, chat_model, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def shown(completions, answer):\n"
        "    with open(__file__ + '.log', 'a') as log:\n"
        "        print(answer, file=log)\n"
        "    return [2] * len(answer)\n"
        "def broken(completions, solution): ...\n"
        "def mute(completions):\n    return [None] * len(completions)\n"
    )
    records = write_records(tmp_path / "sums.jsonl", [{"prompt": "3 + 4?", "answer": "7", "id": 1}])
    flags = {"model": chat_model, "dataset": records, **ONLINE}
    printed = command("check", reward_function=f"{tmp_path}/rewards.py:shown", **flags).out
    assert (tmp_path / "rewards.py.log").read_text() == "['7', '7']\n"
    assert "gives 2.0" in printed and "(unused: id)" in printed
    command("check", error="'solution'", reward_function=f"{tmp_path}/rewards.py:broken", **flags)
    command("check", error="is None", reward_function=f"{tmp_path}/rewards.py:mute", **flags)
