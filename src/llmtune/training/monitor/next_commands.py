"""Suggests the commands that usually follow a run."""

from collections.abc import Iterable
from pathlib import Path

from llmtune.core.config.options import Config
from llmtune.core.config.stage_options import PairOptions
from llmtune.rewards.user_code.calling import CodeSpec, label_of
from llmtune.training.plan import Plan

_OF_REWARDS = ("reward_label", "answer_pattern", "judge_url", "judge_model", "judge_criteria")


def next_commands(plan: Plan) -> list[list[str]]:
    """Returns the words of spec command. Those in capitals are the user's to fill in."""
    config, run = plan.config, str(plan.config.output_dir)
    model = ["--model_name_or_path", run]
    held_out = next((spec for spec in config.eval_dataset.values() if isinstance(spec, str)), "TEST_DATA")
    document = ["--context", "FILE"] if plan.tuning.method.contexts else []
    commands = [["chat", *model, *document]] if plan.preprocessor and not plan.stage.gives_scores else []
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
    return commands if document else [*commands, [*plan.stage.next_stage(run), "--output_dir", "DIR"]]


def _measuring(plan: Plan) -> list[str]:
    config = plan.config
    compare = [] if plan.stage.gives_scores or config.train_from_scratch else ["--compare", "base"]
    if not plan.preprocessor:
        return ["--task", "loss", *compare]
    if config.stage_has(PairOptions) and not (config.samples or plan.stage.gives_scores):
        return ["--reward_model", "REWARD_MODEL", *compare]
    metrics = [spec for spec in config.metric if isinstance(spec, str)]
    return [*_as_words({"metric": metrics}), *reward_flags(config), *compare]


def reward_flags(config: Config) -> list[str]:
    flags = {
        "reward_model": config.reward_model,
        "reward_function": _named(config.reward_function),
        "reward_weights": [f"{weight:g}" for weight in config.reward_weights],
    }
    return _as_words(flags | {name: [value] for name in _OF_REWARDS if (value := getattr(config, name))})


def tool_flags(config: Config) -> list[str]:
    return _as_words(
        {"tools": _named(config.tools), "environment": _named(filter(None, [config.environment]))}
    )


def _as_words(flags: dict[str, list[str]]) -> list[str]:
    return [word for flag, values in flags.items() if values for word in (f"--{flag}", ",".join(values))]


def _named(specs: Iterable[CodeSpec]) -> list[str]:
    return [spec if isinstance(spec, str) else label_of(spec) for spec in specs]
