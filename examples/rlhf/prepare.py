"""Divides the single-turn chats of Anthropic's HH-RLHF into the data files of this recipe.

    python examples/rlhf/prepare.py hh_helpful_short_pairs.json

evaluation/README.md says where that file comes from.
"""

import json
import random
import sys
from pathlib import Path

OUTPUT = Path("runs/rlhf/data")
CHATS, TEST_CHATS, TEST_QUESTIONS = 400, 100, 300
LONGEST_QUESTION, LONGEST_REPLY = 100, 170  # in characters, so that a CPU is enough


def write(name: str, records: list[dict]) -> None:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(record) + "\n" for record in records]
    (OUTPUT / f"{name}.jsonl").write_text("".join(lines))
    print(f"{OUTPUT / name}.jsonl has {len(lines)} records.")


def main() -> None:
    pairs = json.loads(Path(sys.argv[1]).read_bytes())
    # One record for each prompt keeps the test files apart. response_0 is the preferred reply.
    unique = {pair["prompt"].lower().strip(" ?"): pair for pair in pairs}
    records = [{"prompt": pair["prompt"], "response": pair["response_0"]} for pair in unique.values()]
    records = [record for record in records if len(record["prompt"]) <= LONGEST_QUESTION]
    random.Random(0).shuffle(records)

    questions = [record["prompt"] for record in records if record["prompt"].endswith("?")]
    test_questions, questions = questions[:TEST_QUESTIONS], questions[TEST_QUESTIONS:]
    chats = [
        record
        for record in records
        if len(record["response"]) <= LONGEST_REPLY and record["prompt"] not in test_questions
    ]
    test_chats, chats = chats[:TEST_CHATS], chats[TEST_CHATS:][:CHATS]
    write("chats", chats)
    write("test_chats", test_chats)
    write("questions", [{"prompt": question} for question in questions])
    write("test_questions", [{"prompt": question} for question in test_questions])


if __name__ == "__main__":
    main()
