"""Suggests the commands that usually follow a run."""

from collections.abc import Iterable
from pathlib import Path

from llmtune.rewards.user_code.calling import Given, label_of
from llmtune.stages.online import OnlineStage
from llmtune.training.plan import Plan

_FOLLOWING = {
    "pt": ("sft", "CHATS"),
    "sft": ("rm", "PAIRS"),
    "dpo": ("dpo", "MORE_PAIRS"),
    "distill": ("dpo", "PAIRS"),
}
_OF_REWARDS = ("reward_label", "answer_pattern", "judge_url", "judge_model", "judge_criteria")


def next_commands(plan: Plan) -> list[list[str]]:
    """Returns the words of each command. Those in capitals are the user's to fill in."""
    config, run = plan.config, str(plan.config.output_dir)
    model = ["--model_name_or_path", run]
    held_out = next((each for each in config.eval_dataset.values() if isinstance(each, str)), "TEST_DATA")
    document = ["--context", "FILE"] if plan.tuning.method.contexts else []
    commands = (
        [["chat", *model, *document]] if plan.stage.preprocessor and not plan.stage.gives_scores else []
    )
    if not (config.tools or config.environment):  # eval runs no tools
        commands.append(["eval", *model, "--dataset", held_out, *_measuring(plan)])
    if not plan.tuning.method.prefix_length:
        commands.append(
            [
                "export",
                *model,
                *document,
                "--export_dir",
                f"{Path(run).parent / Path(run).resolve().name}-model",
            ]
        )
    return commands if document else [*commands, [*_next_stage(plan), "--output_dir", "DIR"]]


def _measuring(plan: Plan) -> list[str]:
    config = plan.config
    compare = [] if plan.stage.gives_scores or config.train_from_scratch else ["--compare", "base"]
    if not plan.stage.preprocessor:
        return ["--task", "loss", *compare]
    if config.stage in ("dpo", "kto"):
        return ["--reward_model", "REWARD_MODEL", *compare]
    metrics = [each for each in config.metric if isinstance(each, str)]
    return [*_as_words({"metric": metrics}), *_rewards(plan), *compare]


def _next_stage(plan: Plan) -> list[str]:
    config, run = plan.config, str(plan.config.output_dir)
    stage, data = _FOLLOWING.get(config.stage, (config.stage, "MORE_DATA"))
    words = ["--model_name_or_path", run]
    if plan.stage.gives_scores:
        start, stage, data = config.model_name_or_path, "ppo", "PROMPTS"
        policy = start if isinstance(start, str) and not plan.source.is_reward_model else "MODEL"
        words = ["--model_name_or_path", policy, "--reward_model", run]
    elif isinstance(plan.stage, OnlineStage):
        data, environment = "MORE_PROMPTS", filter(None, [config.environment])
        words += _as_words({"tools": _named(config.tools), "environment": _named(environment)})
        words += [
            *_rewards(plan),
            *(["--grpo_kl_coef", f"{config.grpo_kl_coef:g}"] if config.grpo_kl_coef else []),
        ]
    return ["--stage", stage, *words, "--dataset", data]


def _rewards(plan: Plan) -> list[str]:
    config = plan.config
    flags = {
        "reward_model": config.reward_model,
        "reward_function": _named(config.reward_function),
        "reward_weights": [f"{weight:g}" for weight in config.reward_weights],
    }
    return _as_words(flags | {name: [value] for name in _OF_REWARDS if (value := getattr(config, name))})


def _as_words(flags: dict[str, list[str]]) -> list[str]:
    return [word for flag, values in flags.items() if values for word in (f"--{flag}", ",".join(values))]


def _named(given: Iterable[Given]) -> list[str]:
    return [each if isinstance(each, str) else label_of(each) for each in given]
