"""A user's stage, against plain transformers."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pydantic import Field
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_pt_utils import LabelSmoother

import llmtune
from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.core.config.yaml_files import read_settings
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.stages.registry import load_stage
from llmtune.stages.rm import RewardModeling
from mishaps import Crash
from processes import as_flags
from reference import assert_same, curve, load_plain, saved_weights
from tiny import CHATS, PAIRS, ROOT

FOCAL, RLOO = f"{ROOT}/examples/focal_loss.py:Focal", f"{ROOT}/examples/rloo.py:RLOO"
ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": len(CHATS), "micro_batch_tokens": 64}


@pytest.fixture
def plain_step(chat_model, dump):
    """Gives the loss and the gradient's norm of a function of all the targets' logits, in plain torch."""

    def run(loss_of):
        model, logits, targets = AutoModelForCausalLM.from_pretrained(chat_model), [], []
        for line in dump(CHATS):
            labels = torch.tensor(line["labels"][1:])
            logits.append(model(torch.tensor([line["input_ids"]])).logits[0, :-1][labels >= 0])
            targets.append(labels[labels >= 0])
        (loss := loss_of(torch.cat(logits), torch.cat(targets))).backward()
        return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()

    return run


def first_step(result):
    return curve(result.history)[0], curve(result.history, "grad_norm")[0]


def test_the_focal_loss_is_the_plain_one(train, plain_step):
    def focal(logits, targets):
        nll = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return ((1 - (-nll).exp()) ** 30 * nll).mean()

    result = train(stage=FOCAL, focal_gamma=30, finetuning_type="full", **ONE_STEP)
    assert first_step(result) == pytest.approx(plain_step(focal), rel=1e-4)
    assert curve(result.history, "sft_loss")[0] > 1.01 * first_step(result)[0]


def test_label_smoothing_is_that_of_transformers(train, plain_step, monkeypatch):
    monkeypatch.setattr("llmtune.models.output._LOGITS_AT_ONCE", 2000)
    result = train(label_smoothing_factor=0.3, finetuning_type="full", **ONE_STEP)
    expected = plain_step(lambda logits, targets: LabelSmoother(0.3)({"logits": logits}, targets))
    assert first_step(result) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UsageError, match="--label_smoothing_factor has no effect with --stage rm"):
        train(stage="rm", label_smoothing_factor=0.3)


def test_a_loss_can_use_the_entropy(train, plain_step):
    class LeastEntropy(llmtune.Stage):
        def loss(self, output, examples):
            return llmtune.Loss(output.entropy.sum())

    expected = plain_step(lambda logits, _: torch.distributions.Categorical(logits=logits).entropy().mean())
    result = train(stage=LeastEntropy, finetuning_type="full", **ONE_STEP)
    assert first_step(result) == pytest.approx(expected, rel=1e-4)


def test_its_options_are_flags_that_are_checked_saved_and_kept(settings, train, export, tmp_path, capsys):
    file = Path(shutil.copy(ROOT / "examples/focal_loss.py", tmp_path))
    assert main(["--stage", f"{file}:Focal", "--help"]) == 0
    printed = capsys.readouterr().out
    assert (
        "Exponent of the focal weight." in printed and "--template" in printed and "--ppo_clip" not in printed
    )

    flags = settings(stage=f"{file}:Focal", focal_gamma=3, max_steps=3, save_steps=1, val_size=2)
    run = flags["output_dir"]
    for change, message in [
        ({"focal_gamma": "high"}, "--focal_gamma cannot be 'high'"),
        ({"focal_gama": 1}, "Did you mean --focal_gamma"),
        ({"ppo_clip": 1}, "--ppo_clip has no effect"),
        ({"stage": "sft"}, "There is no option --focal_gamma"),
    ]:
        assert main(as_flags(flags | change)) == 2 and message in capsys.readouterr().err
    assert llmtune.check(**flags).steps == 3

    with pytest.raises(ConnectionAbortedError):
        llmtune.train(callbacks=[Crash(2)], **flags)
    with pytest.raises(UsageError, match=r"--focal_gamma was 3\.0, and is now 4\.0"):
        llmtune.train(**flags | {"focal_gamma": 4})
    assert main([str(run / "llmtune.yaml")]) == 0
    unbroken = llmtune.train(**flags | {"output_dir": tmp_path / "unbroken"})
    torch.testing.assert_close(saved_weights(run), saved_weights(unbroken.output_dir), atol=0, rtol=0)
    assert unbroken.metrics["eval_loss"] > 0

    file.unlink()
    assert_same(load_plain(export(run)), unbroken.model)
    assert train(model_name_or_path=run, max_steps=1).steps == 1


def test_its_state_and_options_of_any_type_survive_a_resume(train, tmp_path):
    class Annealed(llmtune.Stage):
        class Config(llmtune.Options):
            beta: float = Field(0.5, gt=0)  # which trl has too, for other things
            floor: float | None = 0.1
            notes: Path = Path("notes")
            window: tuple[int, int] = (1, 2)

        weight = 1.0

        def loss(self, output, examples):
            return llmtune.Loss(-self.weight * output.logprobs.sum())

        def after_step(self, means):
            self.weight *= self.config.beta
            return {"weight": self.weight}

        def state_dict(self):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight = state["weight"]

    flags = {"stage": Annealed, "beta": 0.25, "max_steps": 3, "save_steps": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)
    assert curve(train(**flags).history, "weight") == [0.25, 0.25**2, 0.25**3]
    assert read_settings(tmp_path / "run/llmtune.yaml")["window"] == [1, 2]


def test_an_installed_package_can_name_a_stage(train, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/focal_loss.py", tmp_path / "my_losses.py")
    (metadata := tmp_path / "my_losses-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-losses\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[llmtune.stages]\nfocal = my_losses:Focal\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert curve(train(stage="focal", **ONE_STEP).history) == curve(train(stage=FOCAL, **ONE_STEP).history)
    with pytest.raises(UsageError, match="Did you mean focal"):
        train(stage="focall")


def test_a_changed_encoder_does_not_get_the_cached_examples(settings):
    def stage_that_cuts_to(length):
        class Start(Encoder):
            def encode(self, index, record, report):
                return Example(index, [TokenSequence.labelled([5] * length)])

        class Mine(llmtune.Stage):
            def encoder(self):
                return Start()

            def loss(self, output, examples):
                return llmtune.Loss(-output.logprobs.sum())

        return Mine

    tokens = [llmtune.check(**settings(stage=stage_that_cuts_to(length))).tokens for length in (3, 4)]
    assert tokens == [3 * len(CHATS), 4 * len(CHATS)]


def test_a_stage_that_extends_rm_makes_a_reward_model(train):
    class Squared(RewardModeling):
        def loss(self, output, examples):
            loss = super().loss(output, examples)
            return llmtune.Loss(loss.value + output.end_values.square().sum(), loss.metrics)

    run = train(stage=Squared, dataset=PAIRS, center_rewards_coefficient=0.1).output_dir
    assert isinstance(llmtune.load(run, bf16=False).score(CHATS[0]["messages"]), float)


def test_a_function_can_be_the_preference_loss(train):
    def sigmoid(chosen, rejected, beta):
        return -torch.nn.functional.logsigmoid(beta * (chosen - rejected))

    flags = {"stage": "dpo", "dataset": PAIRS, "pref_beta": 0.5, "max_steps": 3}
    assert_same(train(pref_loss=sigmoid, **flags).model, train(**flags).model)
    hinged = train(pref_loss=f"{ROOT}/examples/hinge_loss.py:hinge", **flags)
    assert curve(hinged.history)[0] == pytest.approx(1)
    with pytest.raises(UsageError, match="one loss for each pair"):
        train(pref_loss=lambda chosen, rejected: (rejected - chosen).mean(), **flags)


def test_rloo_takes_the_step_of_a_plain_loop(train, chat_model):
    tokenizer, seen = AutoTokenizer.from_pretrained(chat_model), []

    def reward(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [ids[0] / 100 for ids in completion_ids]

    flags = {"max_new_tokens": 3, "max_steps": 1, "per_device_train_batch_size": 2, "rloo_k": 3}
    result = train(stage=RLOO, reward_function=reward, finetuning_type="full", **flags)
    model, loss = AutoModelForCausalLM.from_pretrained(chat_model), 0
    for prompt, ids in seen:
        others = sum(other[0] / 100 for same, other in seen if same == prompt) - ids[0] / 100
        start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        logprobs = model(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1].log_softmax(1)
        loss -= (ids[0] / 100 - others / 2) * logprobs[range(len(ids)), ids].sum() / len(seen)
    loss.backward()
    expected = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert len(seen) == 6 and first_step(result) == pytest.approx(expected, rel=1e-3)


def test_the_manuals_stage_with_a_reference_runs(train, sft_run, chat_model):
    page, names = (ROOT / "docs/adding-a-stage.md").read_text(), {"__name__": __name__}
    exec(page.partition("## A reference model")[2].split("```")[1].removeprefix("python"), names)
    flags = {"stage": names["Anchored"], "model_name_or_path": sft_run, "max_steps": 2, "val_size": 2}
    first, second = curve(train(**flags).history, "distance")
    assert first == pytest.approx(0, abs=1e-8) and second > 1e-4
    assert curve(train(ref_model=chat_model, **flags).history, "distance")[0] > 1e-4


def test_an_rl_stage_with_state_resumes_inside_a_rollout(train, tmp_path):
    class Counting(load_stage(RLOO)):
        updates = 0

        def __init__(self, *args):
            super().__init__(*args)
            self.schedule = replace(self.schedule, minibatches=2, epochs=2)

        def after_step(self, means):
            self.updates += 1
            return {"updates": self.updates}

        def state_dict(self):
            return {"updates": self.updates}

        def load_state_dict(self, state):
            self.updates = state["updates"]

    flags = {"stage": Counting, "reward_function": lambda completion_ids: [ids[0] for ids in completion_ids]}
    flags |= {"max_new_tokens": 3, "max_steps": 5, "save_steps": 1, "logging_steps": 1}
    flags |= {"per_device_train_batch_size": 2}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(4)], output_dir=tmp_path / "run", **flags)
    resumed, unbroken = train(output_dir=tmp_path / "run", **flags), train(**flags)
    assert_same(resumed.model, unbroken.model, atol=0)
    assert curve(resumed.history, "updates") == [1, 2, 3, 4, 5]
    assert len(set(curve(resumed.history, "reward")[:4])) == 1


class Mean(llmtune.Stage):
    def loss(self, output, examples):
        return llmtune.Loss(-output.logprobs)


class Twice(Mean):
    def batches(self, data, trainer):
        for examples in data:
            yield from (examples, examples)

    def loss(self, output, examples):
        return llmtune.Loss(-output.logprobs.sum())


class Clash(Mean):
    class Config(llmtune.Options):
        seed: int = 1


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Mean, "must give the loss as a tensor with one number"),
        (Twice, "must yield 1 for each item"),
        (Clash, "declares --seed, which llmtune has already"),
        (llmtune.Stage, "must define loss"),
        (dict, "no subclass of llmtune.Stage"),
        ("absent.py:Focal", "with a file that exists"),
        (FOCAL + "l", "Did you mean Focal"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_mistake_in_a_stage_is_named(stage, message, train):
    with pytest.raises(UsageError, match=message):
        train(stage=stage)
