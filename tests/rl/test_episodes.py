"""Episodes with tools, on a tiny model that knows by heart when to call one."""

import asyncio
import sqlite3
import threading

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import trained_by_heart
from llmtune import ToolCall, UsageError
from llmtune.core.config.stage_options import ToolOptions
from llmtune.data.chat.responses import ResponseReader
from llmtune.rewards.user_code.host import Host
from llmtune.rl.toolbox import Toolbox
from reference import curve, saved_weights
from tiny import chat, read_records, write_records
from trained_by_heart import CALLS, TOOLS, Weather, rain

LIMA, HELLO = ({"prompt": record["messages"][:1]} for record in (CALLS[0], CALLS[2]))
SURE = {
    "stage": "grpo",
    "num_generations": 2,
    "max_new_tokens": 200,
    "temperature": 0.1,
    "max_steps": 1,
    "logging_steps": 1,
}


@pytest.fixture
def play(train, router):
    """Trains for a step, and returns the result with the arguments that the reward was given."""

    def run(**flags):
        seen = {}

        def reward(completions, **others):
            seen.update(others, completions=completions)
            return [float(index % 2) for index in range(len(completions))]

        flags = SURE | {"model_name_or_path": router, "dataset": [LIMA], "reward_function": reward} | flags
        return train(**{name: value for name, value in flags.items() if value is not None}), seen

    return run


@pytest.mark.report
def test_an_episode_has_the_ids_that_the_template_gives_its_messages(play, router):
    result, seen = play(tools=[rain], dataset=[LIMA, HELLO], train_sampling_strategy="sequential")
    called, _, answered, _ = seen["completions"]
    assert [(message["role"], message["content"]) for message in called] == [
        ("assistant", ""),
        ("tool", "3 mm"),
        ("assistant", "It is wet."),
    ]
    assert answered == [{"role": "assistant", "content": "Good day."}]
    tokenizer = AutoTokenizer.from_pretrained(router)
    start, episode = (
        tokenizer.apply_chat_template(
            messages, TOOLS, add_generation_prompt=messages == LIMA["prompt"], return_dict=False
        )
        for messages in (LIMA["prompt"], LIMA["prompt"] + called)
    )
    assert start + seen["completion_ids"][0] == episode[:-1]  # which ends in a line break
    log = result.history[0]
    assert (log["turns"], log["tool_calls"], log["tool_errors"], log["stop_rate"]) == (1.5, 0.5, 0, 1)
    assert read_records(result.output_dir / "rollouts.jsonl")[0]["episode"] == called
    assert "rain({&#39;city&#39;: &#39;Lima&#39;})" in (result.output_dir / "report.html").read_text()


def test_the_gradient_is_a_plain_loops_over_the_sampled_tokens_alone(play, router, chat_model):
    sgd = {"finetuning_type": "full", "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.01}
    result, seen = play(tools=[rain], temperature=0.7, num_generations=8, scale_rewards="none", **sgd)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(chat_model), router
    ).merge_and_unload()
    tokenizer, terms = AutoTokenizer.from_pretrained(router), []
    start = tokenizer.apply_chat_template(
        LIMA["prompt"], TOOLS, add_generation_prompt=True, return_dict=False
    )
    opening, end = (
        tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False),
        tokenizer.eos_token_id,
    )
    model.requires_grad_()
    for index, ids in enumerate(seen["completion_ids"]):
        is_sampled, mask = True, []
        for count, token in enumerate(ids, 1):  # a turn runs from its opening to its end token
            mask.append(is_sampled)
            is_sampled = token != end if is_sampled else ids[:count][-len(opening) :] == opening
        logprobs = (model(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1] / 0.7).log_softmax(-1)
        terms.append((0.5 - index % 2) * logprobs[range(len(ids)), ids][torch.tensor(mask)])
    assert (
        sum(map(len, terms)) < sum(map(len, seen["completion_ids"]))
        and len({*map(tuple, seen["completion_ids"])}) > 1
    )
    assert result.history[0]["completion_length"] == sum(map(len, terms)) / 8
    torch.cat(terms).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_ppo_plays_episodes_and_starts_without_kl(play):
    result, _ = play(
        stage="ppo", num_generations=None, tools=[rain], dataset=[LIMA, HELLO], ppo_buffer_size=1, max_steps=2
    )
    assert (result.history[0]["kl"], result.history[0]["tool_calls"]) == (0, 0.5) and result.history[0][
        "approx_kl"
    ] < 1e-6


@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"max_new_tokens": 66}], ids=str)
def test_an_episode_that_reaches_a_limit_is_unfinished_and_ends_in_its_own_turn(limit, play):
    result, seen = play(tools=[rain], **limit)
    [last] = seen["completions"][0]
    assert last["tool_calls"] and result.history[0]["stop_rate"] == 0


def test_an_exception_and_a_malformed_call_go_back_to_the_model(play, monkeypatch):
    def broken(city: str):
        raise KeyError("no gauge")

    broken.__name__, broken.__doc__ = "rain", rain.__doc__
    result, seen = play(tools=[broken], max_turns=2)
    assert (
        seen["completions"][0][1]["content"] == """{'error': "'no gauge'"}"""
        and result.history[0]["tool_errors"] == 1
    )
    monkeypatch.setattr(ResponseReader, "try_reading", lambda *_: None)
    result, seen = play(tools=[rain], max_turns=2)
    request, answer, _ = seen["completions"][0]
    assert (
        "<tool_call>" in request["content"]
        and "malformed" in answer["content"]
        and result.history[0]["tool_errors"] == 1
    )


def test_an_environment_observes_keeps_state_and_rewards(play):
    rows = [chat("Lim") | {"rest": "a?"}, chat("Hel") | {"rest": "lo"}]
    result, seen = play(environment=Weather, dataset=rows, train_sampling_strategy="sequential")
    assert [prompt[-1]["content"] for prompt in seen["prompts"]] == ["Lima?", "Lima?", "Hello", "Hello"]
    assert [environment.asked for environment in seen["environments"]] == [["Lima"], ["Lima"], [], []]
    assert (result.history[0]["rewards/Weather/mean"], result.history[0]["reward"]) == (0.5, 1.0)
    assert curve(play(environment=Weather, dataset=rows, reward_function=None)[0].history, "reward") == [0.5]


@pytest.mark.slow
def test_episodes_do_not_depend_on_batching_or_ranks(train, launch, router, tmp_path):
    data = write_records(
        tmp_path / "asked.jsonl", [chat("Lim") | {"rest": "a?"}, chat("Bot") | {"rest": "h?"}]
    )
    flags = SURE | {
        "model_name_or_path": router,
        "dataset": data,
        "temperature": 0.85,
        "num_generations": 4,
        "optim": "sgd",
        "max_steps": 2,
    }
    flags["environment"] = f"{trained_by_heart.__file__}:Weather"
    undivided = train(**flags, per_device_train_batch_size=2)
    assert max(curve(undivided.history, "grad_norm")) > 0
    for run in (
        train(**flags, generation_batch_size=1, micro_batch_tokens=1).output_dir,
        launch(**flags, per_device_train_batch_size=1),
    ):
        torch.testing.assert_close(saved_weights(run), saved_weights(undivided.output_dir))


def documented(function):
    function.__doc__ = "Waits."
    return function


def test_calls_run_at_once_and_a_slow_one_times_out():
    barrier, release = threading.Barrier(3), threading.Event()

    @documented
    def meet():
        return barrier.wait() * 0

    @documented
    def hang():
        release.wait()

    @documented
    async def sleep():
        await asyncio.sleep(1000)

    toolbox = Toolbox(ToolOptions(tools=[meet, hang, sleep], tool_timeout=2), Host([meet]))
    calls = [
        [ToolCall(name, {}) for name in names]
        for names in (["meet", "hang", "meet"], ["sleep", "meet", "other"])
    ]
    results = toolbox.run([(None, call) for call in calls])
    release.set()
    late = "{'error': 'The call took longer than 2 seconds.'}"
    assert [[result.text for result in episode] for episode in results] == [
        ["0", late, "0"],
        [late, "0", "{'error': 'Tool other not found.'}"],
    ]


class Notes:
    """Its state is bound to a thread, and it has members that are no tools."""

    @classmethod
    def from_file(cls, file): ...

    @property
    def last(self):
        return self.table.execute("select max(rowid) from notes").fetchone()[0]

    def reset(self, question):
        self.table = sqlite3.connect(":memory:")
        self.table.execute("create table notes (text)")
        return question

    @documented
    def note(self):
        return self.table.execute("insert into notes values ('')").lastrowid

    @staticmethod
    @documented
    def spin():
        while True:
            pass


def test_an_environments_plain_methods_run_in_order_on_its_own_thread():
    toolbox = Toolbox(ToolOptions(environment=Notes, tool_timeout=0.5), Host([Notes]))
    (first, _), (second, _) = toolbox.reset([{"question": "Hi"}] * 2)
    note, spin = ToolCall("note", {}), ToolCall("spin", {})
    results = toolbox.run([(first, [note, spin, note]), (second, [note])])
    assert [[result.text for result in episode if not result.failed] for episode in results] == [
        ["1", "2"],
        ["1"],
    ]
    assert toolbox.names == ["note", "spin"] and "took longer" in results[0][1].text


@pytest.mark.parametrize("record", [{}, {"prompt": [{"role": "user", "content": ""}]}], ids=str)
def test_reset_may_give_the_whole_question(record, play, caplog):
    _, seen = play(environment=Weather, dataset=[record | {"rest": "Lima?"}])
    assert seen["completions"][0][-1]["content"] == "It is wet." and "empty" not in caplog.text
    with pytest.raises(UsageError, match="Record 1 has no question"):
        play(environment=Weather, dataset=[record | {"rest": ""}])


def test_a_plain_get_reward_may_run_its_own_event_loop(play):
    class Own(Weather):
        def get_reward(self):
            return asyncio.run(asyncio.sleep(0, 3))

    assert curve(
        play(environment=Own, dataset=[{"rest": "Hello"}], reward_function=None)[0].history, "reward"
    ) == [3]


class Broken(Weather):
    def reset(self):
        raise OSError("down")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tools": [lambda city: 0]}, "needs type hints, and a docstring"),
        ({"tools": [rain], "environment": Weather}, "Two tools are called rain"),
        ({"tools": [rain], "template": "zephyr"}, "needs a chat template that writes tool calls"),
        ({"environment": dict}, "needs a method reset"),
        ({"environment": Broken}, r"The environment failed: OSError: down \(.*test_episodes.py"),
        ({"max_turns": 2}, "--max_turns has no effect without --tools"),
        ({"tools": "missing.py:f"}, "--tools missing.py:f must be FILE.py:NAME"),
    ],
)
def test_a_mistake_is_named(flags, message, play):
    with pytest.raises(UsageError, match=message):
        play(**flags)
