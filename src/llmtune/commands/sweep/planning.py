"""Refuses a sweep whose trials could not run or be compared, and prepares the data that they share."""

import itertools
from contextlib import ExitStack, closing
from pathlib import Path

from llmtune.commands.sweep.results import SweepRecord
from llmtune.commands.sweep.space import Values, with_values
from llmtune.commands.sweep.trials import Setup, SweepRequest
from llmtune.core import console
from llmtune.core.config.options import Config
from llmtune.data.examples import digest, from_row
from llmtune.errors import UsageError
from llmtune.runs import devices
from llmtune.stages.settings import parse_settings
from llmtune.training.arguments import metric_prefix
from llmtune.training.checkpoint.resume import describe_change, identify
from llmtune.training.launch import launching
from llmtune.training.monitor.events import Events
from llmtune.training.plan import Plan, make_plan

_COMBINATIONS_PARSED = 256
_EVALUATIONS_IN_ONE_EPOCH = 5
_OF_THE_SWEEP = {"stage", "metric_for_best_model", "greater_is_better", "use_cpu", "eval_jackknife"}

_SAMPLING = {"max_new_tokens", "temperature", "tools", "environment", "max_turns"}
_GRADING = {"metric", "answer_pattern", "judge_url", "judge_model", "judge_criteria"}
_REWARD = {
    *("reward_model", "reward_model_quantization_bit", "reward_label", "reward_function", "reward_weights"),
}
_IMPLICIT_REWARD = {"pref_beta", "pref_loss", "ref_model"}
_LOSS = {
    *("label_smoothing_factor", "use_dft_loss", "center_rewards_coefficient", "pref_ftx", "simpo_gamma"),
    *("dpo_label_smoothing", "kto_chosen_weight", "kto_rejected_weight"),
    *("teacher_model", "teacher_model_quantization_bit", "distill_loss", "distill_on"),
}
# These settings are part of a metric's definition, so they change it for one and the same model.
_DEFINED_BY = {
    "loss": _LOSS | _IMPLICIT_REWARD,
    "reward": _REWARD,
    "kl": {"ref_model"},
    **dict.fromkeys(("margin", "chosen_reward", "rejected_reward"), _IMPLICIT_REWARD),
}
_OF_TOKENS = {"loss", "sft_loss", "perplexity", "token_accuracy", "kl", "entropy", "completion_length"}
# These change the tokens of the held-out examples, but not what they ask.
_PROMPTING = {
    *("model_name_or_path", "tokenizer_name_or_path", "template", "chat_template_kwargs"),
    *("system_prompt", "source_prefix", "prompt_jinja"),
}


def plan_sweep(request: SweepRequest, settings: Values) -> Setup:
    """Parses the combinations, and plans a run for each value."""
    space, record = request.space, request.earlier
    baseline = record.baseline if record else next(space.grid())
    if record and (day := record.identity.get("template_date")):
        settings = {"template_date": day, **settings}
    with console.quiet():
        for values in itertools.islice(space.grid(), _COMBINATIONS_PARSED):
            _refuse_for_trials(parse_settings(with_values(settings, values))[1])

    with closing(_plan(with_values(settings, baseline))) as first:
        shared, identity = _shared_settings(first, request.prunes), identify(first)
        identity["load_best_model_at_end"] = first.args.load_best_model_at_end  # it picks a trial's score
        gpus, days = _count_gpus(first.config), {first.chosen.get("template_date")}
        for name, change in space.changes_from(baseline):
            changed = with_values(settings, baseline | {name: change, "overwrite_cache": False})
            with console.quiet(), closing(_plan(changed)) as other:
                _require_comparable(name, first, other)
            gpus = max(gpus, _count_gpus(other.config))
            days.add(other.chosen.get("template_date"))
    if len(days) == 1 and None not in days:  # every template prints the date, and a sweep may outlast the day
        shared["template_date"] = days.pop()
    else:
        identity.pop("template_date", None)

    if record:
        _require_same_sweep(request.folder, record, identity, first.config)
    else:
        record = SweepRecord(
            metric=first.args.metric_for_best_model,
            greater_is_better=first.args.greater_is_better,
            baseline=baseline,
            identity=identity,
        )
    runs_alone = bool(first.config.vllm_server_url)  # that server holds one trial's weights
    return Setup(shared, record, gpus, runs_alone)


def _plan(settings: Values) -> Plan:
    stage, config = parse_settings(settings)
    config = config.replace(trainer={"metric_for_best_model": stage.evaluated(config)[0]} | config.trainer)
    with ExitStack() as stack:
        with console.quiet():  # or it would advise using all the GPUs
            launch = stack.enter_context(launching(stage, config, dry=True))
        return make_plan(stage, launch, Events([]))


def _refuse_for_trials(config: Config) -> None:
    flags = config.trainer
    if not (config.val_size or config.eval_dataset):
        raise UsageError("A sweep ranks its trials on held-out data. Add --val_size or --eval_dataset.")
    if config.push_to_hub:
        raise UsageError("--push_to_hub would upload every trial. Remove it, and export the winner.")
    if flags.get("resume_from_checkpoint") is not None:
        raise UsageError("--resume_from_checkpoint cannot go with a sweep, which the same command resumes.")
    for engine in ("deepspeed", "fsdp"):
        if flags.get(engine) and not config.num_processes:
            raise UsageError(f"--{engine} in a sweep needs --num_processes, the processes of each trial.")


def _shared_settings(plan: Plan, prunes: bool) -> Values:
    """Returns what each trial gets besides the user's settings."""
    args = plan.args
    shared = {
        "metric_for_best_model": args.metric_for_best_model,
        "eval_jackknife": True,
        "overwrite_cache": False,  # the data has just been prepared
        # A trial whose checkpoints cannot be resumed has to start again.
        "overwrite_output_dir": args.save_only_model or args.save_strategy == "no",
    }
    has_schedule = plan.config.trainer.keys() & {"eval_steps", "eval_strategy", "load_best_model_at_end"}
    if prunes and plan.max_steps <= plan.steps.per_epoch and not has_schedule:
        shared["eval_steps"] = 1 / _EVALUATIONS_IN_ONE_EPOCH  # or nothing is known of a trial before its end
    return shared


def _count_gpus(config: Config) -> int:
    """Counts the GPUs that one trial takes."""
    present = len(devices.gpus())
    if config.trainer.get("use_cpu") or not present:
        return 0
    if config.device_map:
        return present
    named = [str(value).partition(":")[2] for name, value in config if name.endswith("_model_device")]
    highest = max((int(index) for index in named if index.isdecimal()), default=0)
    count = max((config.num_processes or 1) + config.vllm_gpus, highest + 1)
    if count > present:
        raise UsageError(f"Each trial needs {count} GPUs, and there are {present}. Lower --num_processes.")
    return count


def _require_comparable(flag: str, first: Plan, other: Plan) -> None:
    """Goes by the parsed settings, since another tool's flag may stand for several of them."""
    ours, theirs = (dict(plan.config) | plan.config.trainer for plan in (first, other))
    changed = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    changed -= {"trainer", "overwrite_cache"}
    if not changed:
        raise UsageError(f"--vary {flag} has two values that give the same run. Remove one.")
    if changed & _OF_THE_SWEEP:
        raise UsageError(f"--vary cannot take {flag}, which all trials must have in common.")

    metric, names = first.args.metric_for_best_model, first.stage.evaluated(first.config)
    set_name, measure = next(
        (set_name, name)
        for set_name in first.data.evaluation
        for name in names
        if metric == f"{metric_prefix(set_name)}_{name}"
    )
    if changed & _defining(measure, first.config):
        fair = ", ".join(name for name in names if not changed & _defining(name, first.config))
        remedy = f"Rank them by one of {fair}, with --metric_for_best_model." if fair else "Remove it."
        raise UsageError(
            f"--vary {flag} changes what {metric} measures, so trials cannot be compared. {remedy}"
        )

    by_record = changed <= _PROMPTING and measure not in _OF_TOKENS
    if _held_out(first, set_name, by_record) != _held_out(other, set_name, by_record):
        if changed == {"seed"}:
            remedy = "Add --data_seed, which then chooses them."
        elif first.config.val_size and changed & {"dataset", "max_samples", "data_seed"}:
            remedy = "Give an --eval_dataset in place of --val_size."
        else:
            remedy = "Remove it, or compare separate runs with `llmtune eval`."
        raise UsageError(
            f"--vary {flag} changes the held-out examples or their tokens, so trials cannot be compared by "
            f"{metric}. {remedy}"
        )


def _defining(measure: str, config: Config) -> set[str]:
    of_generation = set() if measure in _OF_TOKENS and not config.samples else _SAMPLING | _GRADING
    of_own_stage = config.added_names() if measure == "loss" else set()
    return _DEFINED_BY.get(measure, set()) | of_generation | of_own_stage


def _held_out(plan: Plan, set_name: str, by_record: bool) -> object:
    examples = map(from_row, plan.data.evaluation.get(set_name, ()))
    return [example.index for example in examples] if by_record else digest(examples)


def _require_same_sweep(folder: Path, record: SweepRecord, identity: Values, config: Config) -> None:
    changes = [
        describe_change(name, was, identity[name], config, since="the sweep began")
        for name, was in record.identity.items()
        if identity.get(name, was) != was
    ]
    if changes:
        raise UsageError(
            "\n  ".join([f"Cannot continue the sweep in {folder}:", *changes])
            + "\nPut that back, or choose another --output_dir. A sweep is never overwritten."
        )
