"""Times pretraining on blocks of 4,096 tokens, with full and with shifted sparse attention.

    python evaluation/shift_attention.py DATA_FOLDER

DATA_FOLDER/pretrain/tinyshakespeare.txt is from karpathy/char-rnn on GitHub. The two settings take turns.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from commands import curve, llmtune, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    speeds = {"full": [], "shifted": []}
    with tempfile.TemporaryDirectory() as run:
        for _ in range(args.repeats):
            for name, seen in speeds.items():
                llmtune(
                    stage="pt",
                    model_name_or_path=MODEL,
                    dataset=args.folder / "pretrain" / "tinyshakespeare.txt",
                    output_dir=run,
                    cutoff_len=4096,
                    shift_attn=name == "shifted",
                    per_device_train_batch_size=1,
                    max_steps=3,
                    activation_checkpointing=False,
                )
                seen += list(curve(Path(run), "tokens_per_second").values())[1:]  # the first step warms up
    print_table({name: {"seconds a block": 4096 / statistics.median(seen)} for name, seen in speeds.items()})


if __name__ == "__main__":
    main()
