"""Properties of packing, loss masks and the readers, on inputs that hypothesis draws from a fixed seed."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmtune import UsageError
from llmtune.core.config.data_options import ChatConfig
from llmtune.data.batches import group_for_packing, pack
from llmtune.data.chat.preprocessing import open_preprocessor
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import encode_all
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.readers import text_files
from llmtune.data.readers.data_files import Reading, read_file
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from tiny import END, make_tokenizer

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
TOKENIZER = make_tokenizer()
PREPROCESSOR = open_preprocessor(make_tokenizer(), [TOKENIZER.eos_token_id], ChatConfig())
KNOWN = Reading({"prompt", "completion", "text"})


@st.composite
def sequences(draw):
    """Each starts with a part of an earlier one, so that prefixes are shared."""
    drawn = [[]]
    for _ in range(draw(st.integers(1, 8))):
        start = draw(st.sampled_from(drawn))[: draw(st.integers(0, 40))]
        drawn.append(start + draw(st.lists(st.integers(0, 2), min_size=0 if start else 1, max_size=20)))
    masks = (draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1)) for ids in drawn[1:])
    return [TokenSequence(ids, [False, *mask]) for ids, mask in zip(drawn[1:], masks, strict=True)]


@seeded
@given(sequences())
def test_in_a_packed_batch_each_target_sees_exactly_its_own_start(drawn):
    batch, seen = pack(drawn), []
    plan, tokens = batch.plan, batch.input_ids[0].tolist()
    keys = list(range(len(tokens))) if plan.key_index is None else plan.key_index.tolist()
    for count, queries in zip(plan.key_lengths, plan.query_lengths, strict=True):
        visible, keys = [tokens[key] for key in keys[:count]], keys[count:]
        seen += [visible[:end] for end in range(count - queries + 1, count + 1)]
    assert batch.position_ids[0].tolist() == [len(context) - 1 for context in seen]
    assert [seen[end] for end in batch.ends] == [sequence.ids for sequence in drawn]
    found = [
        [*seen[position], target]
        for position, target in zip(batch.positions, batch.targets.tolist(), strict=True)
    ]
    assert found == [
        sequence.ids[: end + 1]
        for sequence in drawn
        for end, has_loss in enumerate(sequence.loss_mask)
        if has_loss
    ]


@seeded
@given(sequences(), st.integers(1, 100))
def test_micro_batches_keep_the_budget_and_every_example(drawn, budget):
    groups = group_for_packing([Example(index, [sequence]) for index, sequence in enumerate(drawn)], budget)
    assert sorted(example.index for group in groups for example in group) == list(range(len(drawn)))
    for group in groups:
        laid = [example.sequences[0] for example in group]
        assert pack(laid).input_ids.numel() <= max(budget, *(len(sequence.ids) for sequence in laid))


WORDS = st.lists(st.sampled_from([*"ab é海😀\n\t{}%<>|", "assistant", "user\n", "Honey"]), max_size=8).map(
    "".join
)


@seeded
@given(
    st.lists(st.tuples(WORDS, WORDS, st.booleans()), max_size=3), st.tuples(WORDS, WORDS), st.integers(8, 200)
)
def test_labels_are_the_unmarked_completions_in_their_served_context(earlier, last, cutoff):
    messages, expected = [], []
    for question, answer, is_trained in [*earlier, (*last, True)]:
        messages.append({"role": "user", "content": question})
        prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        messages.append({"role": "assistant", "content": answer, "loss": is_trained})
        expected += [(prompt, answer + END)] if is_trained else []

    def encoded(limit):
        examples = encode_all(
            ChatEncoder(PREPROCESSOR, limit), [make_record("", {"messages": messages})], Report(name="")
        )
        return [sequence for example in examples for sequence in example.sequences]

    found = []
    for untruncated in encoded(10**4):
        mask = [*untruncated.loss_mask, False]
        for start in (
            position for position in range(1, len(mask)) if mask[position] and not mask[position - 1]
        ):
            found.append(
                (untruncated.ids[:start], TOKENIZER.decode(untruncated.ids[start : mask.index(False, start)]))
            )
    assert found == expected
    for cut in encoded(cutoff):
        assert len(cut.ids) <= cutoff and any(uncut.cut(len(cut.ids)) == cut for uncut in encoded(10**4))


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from([" Honey", " é", " 海😀", " a b"]), st.booleans()), min_size=1, max_size=5
    )
)
def test_labels_are_the_unmarked_parts_of_a_completion(parts):
    parts = [("So", True), *parts]
    content = [{"type": "text", "text": text, "train": is_trained} for text, is_trained in parts]
    record = make_record("", {"prompt": "Say.", "completion": [{"role": "assistant", "content": content}]})
    (example,) = encode_all(ChatEncoder(PREPROCESSOR, 10**4), [record], Report(name=""))
    labels = [label for label in example.sequences[0].labels if label != -100]
    assert TOKENIZER.decode(labels) == "".join(text for text, is_trained in parts if is_trained) + END


CELLS = st.lists(st.sampled_from([*"a7 ,;|\t\n\"'\\é海{[", "prompt", "text", "007", "sep="]), max_size=6).map(
    "".join
)
RECORDS = st.lists(
    st.fixed_dictionaries({"ask": CELLS, "reply": CELLS.filter(str.strip)}), min_size=1, max_size=6
)


def write(records, path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        import openpyxl  # here, because `make test-cuda` collects this file on machines without it

        book = openpyxl.Workbook()
        for cells in [("ask", "reply"), *((record["ask"], record["reply"]) for record in records)]:
            book.active.append(list(cells))
        book.save(path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, records[0], delimiter=";" if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(records)
    elif path.suffix == ".gz":
        path.write_bytes(
            gzip.compress("\n".join(json.dumps(record, ensure_ascii=False) for record in records).encode())
        )
    else:
        path.write_text(json.dumps(records, indent=len(records) % 3 or None))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl.gz", "a.parquet", "a.xlsx"])
@seeded
@given(records=RECORDS)
def test_a_reader_returns_every_record_that_was_written(name, records, tmp_path):
    """Cells may hold the names of known columns, and must not become the header."""
    write(records, tmp_path / name)
    assert [record.fields for record in read_file(tmp_path / name, False, KNOWN)] == records


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.txt", "a.xlsx", "a.parquet"])
@seeded
@given(
    content=st.binary(max_size=40)
    | st.lists(CELLS | st.sampled_from(['{"a":', "}", "]", "\r", "\0"])).map(
        lambda parts: "".join(parts).encode()
    )
)
def test_any_bytes_give_records_or_a_usage_error(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    try:
        assert all(
            record.where.startswith(str(tmp_path)) for record in read_file(tmp_path / name, False, KNOWN)
        )
    except UsageError as error:
        assert name in str(error)


@seeded
@given(st.lists(st.text("ab \n", max_size=30)))
def test_a_texts_pieces_join_up_and_do_not_depend_on_how_it_was_read(monkeypatch, parts):
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 4)
    monkeypatch.setattr(text_files, "_LONGEST_PIECE", 12)
    pieces = list(text_files.in_pieces(parts))
    assert "".join(pieces) == "".join(parts) and max(map(len, pieces)) <= 12
    assert pieces == list(text_files.in_pieces(["".join(parts)]))
