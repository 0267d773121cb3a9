"""Times sampling of completions whose lengths vary tenfold, with little memory, beside an earlier commit."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.commands import print_table
from harness.job import EVALUATION, Job, JobProcess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="53567ce", help="default: the last commit with a cache in rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bf16", action="store_true", help="instead of fp32")
    parser.add_argument("--completions", type=int, default=64, help="a multiple of 8")
    parser.add_argument("--max_new_tokens", type=int, default=512)
    parser.add_argument("--memory", type=float, default=0.25, help="as a share of what all could fill")
    args = parser.parse_args()
    job = Job(
        "decoding",
        flags={"model_name_or_path": args.model, "bf16": args.bf16},
        options={"count": args.completions, "limit": args.max_new_tokens, "memory": args.memory},
    )
    rows, log = {}, EVALUATION.parent / "build" / "long_completions.log"
    log.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.baseline, "src"], cwd=EVALUATION.parent)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for version, libraries in (("this tree", []), (args.baseline, [Path(folder, "src")])):
            result = JobProcess(job, log, libraries=libraries).finish()
            if "failure" in result:
                sys.exit(result["failure"])
            rows |= {f"{workload}, {version}": rates for workload, rates in result.items()}
    print_table(dict(sorted(rows.items())))


if __name__ == "__main__":
    main()
