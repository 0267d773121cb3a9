"""What is cut off a record costs next to nothing, and what is left has the ids of the whole record."""

from importlib.resources import files

import pytest

from llmtune.core.config.data_options import ChatConfig
from llmtune.data.chat.preprocessing import open_preprocessor
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.chat.tokenizing import PieceTokenizer, clip, encode
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.contexts import ContextReader
from llmtune.data.encoders.kto import KTOEncoder
from llmtune.data.encoders.pairs import LabelledPairEncoder, PairEncoder
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from llmtune.errors import UsageError
from llmtune.result import ToolCall
from tiny import chat, make_tokenizer

CUTOFF = 170
HUGE = "".join(f"Line {number} of the log.\n" for number in range(90_000))  # 2 MB
CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}


def preprocessor(template="chatml", **flags):
    tokenizer = make_tokenizer()
    return open_preprocessor(tokenizer, [tokenizer.eos_token_id], ChatConfig(template=template, **flags))


def encoded(encoder, fields):
    report = Report(name="records")
    return encoder.encode(0, make_record("record 1", fields), report), " ".join(report.notes)


@pytest.fixture
def tokenized(monkeypatch):
    """Lists the length of each text that is tokenized."""
    lengths = []

    def counting(tokenize):
        def counted(self, text, *args, **options):
            lengths.append(len(text))
            return tokenize(self, text, *args, **options)

        return counted

    for kind, name in ((PieceTokenizer, "encode"), (type(make_tokenizer()), "_encode_plus")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, counting(method))
    return lengths


def with_result(text):
    question, answer = chat("Look.", "Done.")["messages"]
    return {"messages": [question, CALL, {"role": "tool", "content": text}, answer]}


def labelled_pairs(*arguments):
    return LabelledPairEncoder(*arguments, train_on_prompt=False)


LONG_FIELDS = {
    "tool result": (ChatEncoder, with_result, "were cut"),
    "completion": (ChatEncoder, lambda text: chat("Hi", text, "More.", "No."), "were cut"),
    "question": (ChatEncoder, lambda text: chat(text, "Yes"), "prompt alone"),
    "segment": (ChatEncoder, lambda text: {"segments": [{"text": text, "label": True}]}, "were cut"),
    "prompt": (PromptEncoder, lambda text: {"prompt": text}, "prompt has over"),
    "prefill": (PromptEncoder, lambda text: {"prompt": chat("Hi", text)["messages"]}, "prompt has over"),
    "rm": (PairEncoder, lambda text: {"prompt": "Hi", "chosen": text, "rejected": "No"}, "were cut"),
    "dpo": (labelled_pairs, lambda text: {"prompt": "Hi", "chosen": text, "rejected": "No"}, "were cut"),
    "dpo's prompt": (
        labelled_pairs,
        lambda text: {"prompt": text, "chosen": "Yes", "rejected": "No"},
        "identical up to",
    ),
    "kto": (KTOEncoder, lambda text: {"prompt": "Hi", "completion": text, "label": True}, "were cut"),
}


@pytest.mark.parametrize("in_pieces", [True, False])
@pytest.mark.parametrize("field", LONG_FIELDS)
def test_only_the_start_of_a_huge_field_is_tokenized(field, in_pieces, tokenized, monkeypatch):
    monkeypatch.setattr(PieceTokenizer, "suits", lambda tokenizer: in_pieces)
    kind, record, note = LONG_FIELDS[field]
    encoder = kind(preprocessor(), CUTOFF)
    example, notes = encoded(encoder, record(HUGE))
    assert 0 < sum(tokenized) < 50_000 and note in notes
    assert (example, notes) == encoded(encoder, record(HUGE[:2000]))  # which is too short to be clipped


def test_a_cut_completion_has_the_ids_of_the_whole_text():
    record, encoder = chat("Hi", HUGE[:50_000]), ChatEncoder(preprocessor(), CUTOFF)
    ids = encoder.preprocessor.renderer.tokenizer.apply_chat_template(record["messages"], return_dict=False)
    assert encoded(encoder, record)[0].sequences[0].ids == ids[:CUTOFF]


def test_a_text_of_long_tokens_is_clipped_later():
    tokenizer = make_tokenizer()
    text = "<|im_start|>" * 5000
    start = clip(text, 1000, lambda text: encode(tokenizer, text))
    assert len(start) < len(text) and encode(tokenizer, start)[:1001] == encode(tokenizer, text)[:1001]


def test_the_other_limits_tokenize_only_a_start(tokenized):
    encoder = ChatEncoder(preprocessor(max_source_length=50), CUTOFF)
    assert encoded(encoder, chat(HUGE, "Yes")) == encoded(encoder, chat(HUGE[:1000], "Yes"))
    reader, calls = ResponseReader(encoder.preprocessor.renderer), [ToolCall("look", {})]
    ids = reader.ids_of_results(calls, [HUGE], None, limit=CUTOFF)
    assert ids[: CUTOFF + 1] == reader.ids_of_results(calls, [HUGE[:2000]], None)[: CUTOFF + 1]
    with pytest.raises(UsageError, match="more than 64 chunks"):
        ContextReader(make_tokenizer(), 16).chunks(HUGE)
    assert max(tokenized) < 10_000


def test_the_exchanges_past_the_cutoff_are_not_rendered_one_by_one(monkeypatch):
    renders, text = [], ChatRenderer.text
    monkeypatch.setattr(ChatRenderer, "text", lambda *args, **kw: renders.append(1) or text(*args, **kw))
    results = []
    for exchanges in (20, 300):
        encoder = ChatEncoder(preprocessor(), CUTOFF)
        renders.clear()
        results.append((encoded(encoder, chat(*["Go on.", "Yes."] * exchanges)), len(renders)))
    assert results[0] == results[1]


def test_a_completion_that_fits_once_earlier_reasoning_is_dropped_is_trained():
    encoder = ChatEncoder(preprocessor(str(files("trl") / "chat_templates" / "qwen3.jinja")), CUTOFF)
    messages = [*with_result("Seen")["messages"], *chat("And now?", "Milk.")["messages"]]
    messages[1] = CALL | {"content": f"<think>\n{HUGE[:400]}\n</think>\n\n"}
    first, second = encoded(encoder, {"messages": messages})[0].sequences
    trained = [token for token in second.labels if token >= 0]
    assert len(first.ids) == CUTOFF and "Milk." in make_tokenizer().decode(trained)


def test_a_thumb_is_for_what_is_left_of_a_completion_of_several_exchanges():
    first, *others = chat(*["Go on.", "Yes."] * 6, "And now?", "Milk.")["messages"]
    encoder = KTOEncoder(preprocessor(max_source_length=25), CUTOFF)
    example, _ = encoded(encoder, {"prompt": [first], "completion": others, "label": True})
    trained = [token for token in example.sequences[0].labels if token >= 0]
    assert make_tokenizer().decode(trained) == "Milk.<|im_end|>"
