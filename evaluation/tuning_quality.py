"""Shows with `llmtune eval` that tuning makes SmolLM2-135M (base) better: sft, QLoRA and pretraining.

    python evaluation/tuning_quality.py DATA_FOLDER

DATA_FOLDER/sft has dolly_shard.json and dolly_test.json, parts of databricks-dolly-15k (written by
Databricks' staff; CC BY-SA 3.0) from mehal99/FedLoRA on GitHub. DATA_FOLDER/pretrain has
tinyshakespeare.txt from karpathy/char-rnn. The sizes suit two CPU cores. A run that is finished in
--output_dir is not trained again.
"""

import argparse
from pathlib import Path

from commands import evaluate, llmtune

MODEL = "HuggingFaceTB/SmolLM2-135M"
SHARED = {"model_name_or_path": MODEL, "learning_rate": 5e-4, "num_train_epochs": 1}
HELD_OUT_ROWS, HELD_OUT_LINES = 64, 500


def train(run: Path, **flags: object) -> Path:
    if not (run / "train_results.json").exists():
        llmtune(output_dir=run, **SHARED, **flags)
    return run


def split_text(text: Path, out: Path) -> tuple[Path, Path]:
    lines, parts = text.read_text(encoding="utf-8").splitlines(True), (out / "start.txt", out / "end.txt")
    out.mkdir(parents=True, exist_ok=True)
    for part, own in zip(parts, (lines[:-HELD_OUT_LINES], lines[-HELD_OUT_LINES:]), strict=True):
        part.write_text("".join(own), encoding="utf-8")
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/quality"))
    args = parser.parse_args()
    out, dolly = args.output_dir, args.folder / "sft"
    text, held_out_text = split_text(args.folder / "pretrain" / "tinyshakespeare.txt", out)

    chats = {"dataset": dolly / "dolly_shard.json", "max_samples": 240, "cutoff_len": 512}
    lora = train(out / "lora", per_device_train_batch_size=4, **chats)
    qlora = train(out / "qlora", per_device_train_batch_size=4, quantization_bit=4, **chats)
    blocks = {"dataset": text, "cutoff_len": 256, "per_device_train_batch_size": 2, "max_steps": 20}
    pt = train(out / "pt", stage="pt", **blocks)

    held_out = {"dataset": dolly / "dolly_test.json", "max_samples": HELD_OUT_ROWS}
    evaluate(task="loss", model_name_or_path=lora, compare="base", **held_out)
    evaluate(task="loss", model_name_or_path=qlora, compare=lora, **held_out)
    evaluate(task="loss", model_name_or_path=pt, compare="base", dataset=held_out_text)
    for temperature in (0, 0.7):
        evaluate(task="generation", model_name_or_path=lora, temperature=temperature, **held_out)


if __name__ == "__main__":
    main()
