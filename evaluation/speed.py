"""Times llmtune beside trl and LLaMA-Factory, on the same model, ids, labels, type and adapter.

    python evaluation/speed.py DATA_FOLDER [--works sft rm ...]

DATA_FOLDER has bench/sft32.json and bench/pair16.json, the first rows of alpaca_en_demo.json (written by
GPT-4; CC BY-NC 4.0) and dpo_en_demo.json (Apache-2.0) from hiyouga/LLaMA-Factory on GitHub;
sft/openai_drone_tools.jsonl from the OpenAI cookbook (MIT); and pretrain/c4_demo.jsonl (C4; ODC-BY).

LLaMA-Factory and the trl that has PPO get an environment of their own. Every run has its own process, and the
contenders take turns. All of it takes hours on a CPU, so each result is kept in --work_dir as it comes, and
the same command goes on from there. Delete results.jsonl to measure afresh. It needs Linux.
"""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmark import environments, inputs, table
from benchmark.measuring import VARIABLES, timed
from benchmark.works import WORKS, Contender

RUNNERS = Path(__file__).parent / "benchmark"


def new_job(name: str, args: argparse.Namespace, options: dict) -> dict:
    scratch = args.work_dir / name
    shutil.rmtree(scratch / "run", ignore_errors=True)  # the last contender's
    own = {"options": options, "output_dir": str(scratch / "run"), "result": str(scratch / "result")}
    return inputs.prepare(WORKS[name], args, scratch) | own


def profile(name: str, args: argparse.Namespace) -> str:
    job = new_job(name, args, {})
    command = [sys.executable, "-m", "benchmark.run_profile", json.dumps(job)]
    subprocess.run(command, stdout=sys.stderr, env=VARIABLES, check=True)
    return Path(job["result"]).read_text()


def run(name: str, contender: Contender, args: argparse.Namespace) -> dict:
    job = new_job(name, args, contender.options)
    python = environments.python_for(contender.tool, args.work_dir / "environments")
    log = args.work_dir / name / f"{contender.name}.log"
    if not (found := timed(python, environments.RUNNER[contender.tool], job, log)):
        # A peer may run out of memory, or lack the method on this hardware.
        print(f"{name}, {contender.name}: failed; see {log}", file=sys.stderr)
        return {"failed": True}
    print(f"{name}, {contender.name}: {found['training']:.1f} s", file=sys.stderr)
    return found | {"operations": job["operations"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=["sft", "rm", "dpo"])
    parser.add_argument("--only", default="", help="a regular expression for the contenders' names")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="instead, show where llmtune's time goes")
    parser.add_argument("--decoding", action="store_true", help="instead, time sampling beside transformers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--fp32", action="store_false", dest="bf16", help="instead of bf16")
    parser.add_argument("--work_dir", type=Path, help="default: one under build/ for this model and type")
    args = parser.parse_args()
    if args.decoding:
        given = [args.folder, args.model, "bfloat16" if args.bf16 else "float32"]
        subprocess.run([sys.executable, "-m", "benchmark.run_decoding", *given], env=VARIABLES, check=True)
        return
    default = Path("build", f"speed-{Path(args.model).name}-{'bf16' if args.bf16 else 'fp32'}")
    args.work_dir = (args.work_dir or default).resolve()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    if args.profile:
        print(*(f"{name}: {profile(name, args)}" for name in args.works), sep="\n")
        return
    (kept := args.work_dir / "results.jsonl").touch()
    results = [json.loads(line) for line in kept.read_text().splitlines()]

    for name, turn in itertools.product(args.works, range(args.repeats)):
        for contender in (each for each in WORKS[name].contenders if re.search(args.only, each.name)):
            key = {"work": name, "contender": contender.name, "turn": turn}
            if not any(key.items() <= result.items() for result in results):
                results.append(key | run(name, contender, args))
                with kept.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    rate = subprocess.check_output([sys.executable, RUNNERS / "product_rate.py", *["bf16"] * args.bf16])
    table.show([result for result in results if result["work"] in args.works], float(rate))


if __name__ == "__main__":
    main()
