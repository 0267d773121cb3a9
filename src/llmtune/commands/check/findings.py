"""Collects what a check finds in the data as plain data, and puts it into words."""

from dataclasses import asdict
from typing import Any

from llmtune.commands.check.dataset_stats import dataset_stats
from llmtune.commands.check.duplicates import duplicate_findings, duplicates_in_words
from llmtune.data.report import Report
from llmtune.models.loading.vocabulary import saved_stops
from llmtune.training.plan import Plan

_BAR = 40


def findings(plan: Plan) -> dict[str, Any]:
    tokenizer, tokens = plan.source.tokenizer, plan.template_tokens
    end = tokens.end if tokens else tokenizer.eos_token_id
    stops = saved_stops(plan.source, [tokens.end] if tokens else [])
    counts = asdict(dataset_stats(plan, end, stops))
    trains_end = counts.pop("trains_end")
    return {
        "summary": plan.summary(),
        "data": list(map(_report_as_json, plan.data.train_reports)),
        "evaluation_data": list(map(_report_as_json, plan.data.eval_reports)),
        "mixture": [share._asdict() for share in plan.shares],
        **counts,
        **duplicate_findings(plan.data, plan.config.deduplicate),
        "end_token": {
            "token": None if end is None else tokenizer.decode([end]),
            "is_trained": trains_end,
            "stops_the_saved_model": end in stops,
            "is_new_to_the_model": end not in plan.source.stops,
        },
        "steps": plan.max_steps,
        "cutoff_len": plan.stage.cutoff_len,
        "learning_rate": plan.args.learning_rate,
        "num_train_epochs": plan.args.num_train_epochs,
    }


def in_words(results: dict[str, Any]) -> dict[str, str]:
    end = results["end_token"]
    lines = {
        **results["summary"],
        "records": "\n".join(line for report in results["data"] for line in _record_lines(report)),
    }
    most = max(results["lengths"].values())
    lines["lengths"] = "\n".join(
        f"up to {limit:>7,} {count:>9,} {'#' * -(-_BAR * count // most)}"
        for limit, count in results["lengths"].items()
    )
    lines["tokens"] = (
        f"{results['tokens']:,}, of which {results['trained_tokens']:,} have a label; "
        f"sharing prefixes saves {results['share_saved_by_sharing']:.0%}"
    )
    lines |= duplicates_in_words(results)
    if results["pairs"]:
        share = results["longer_wins"] / results["pairs"]
        lines["pairs"] = f"the longer completion wins {share:.0%} of {results['pairs']:,}"
    if results["trained_tokens"]:
        lines["end token"] = (
            f"{end['token']} is {'' if end['is_trained'] else 'NOT '}trained, and the saved model "
            f"{'stops' if end['stops_the_saved_model'] else 'does NOT stop'} on it; "
            f"{results['ended']:,} of {results['sequences']:,} sequences end in a stop token"
        )
    return lines


def _report_as_json(report: Report) -> dict[str, Any]:
    hidden = {"digest", "repeated_to", "skips_bad_records", *([] if report.with_images else ["with_images"])}
    counts = report.model_dump(by_alias=True, exclude=hidden)
    return counts | {"dropped": report.records - report.kept}


def _record_lines(report: dict[str, Any]) -> list[str]:
    reasons = [f"  {note['rows']:,} {what}" for what, note in report["notes"].items()]
    reasons += [f"  {report['bad']:,} are bad, and were skipped"] if report["bad"] else []
    counts = f"{report['kept']:,} kept, of which {report['cut']:,} cut; {report['dropped']:,} dropped"
    return [f"{report['name']}: {counts}", *reasons]
