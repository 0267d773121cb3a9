import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from legacy import write_sentencepiece
from llmtune import UsageError
from tiny import END, START, chat, make_model, make_tokenizer


@pytest.fixture
def old_llama(tmp_path):
    """As the first conversions were published."""
    folder = tmp_path / "llama"
    make_model(eos_id=1).save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"pad_token_id": -1}))
    tokens = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"tokenizer_class": "LLaMATokenizer"}))
    return folder, write_sentencepiece(folder / "tokenizer.model")


@pytest.mark.parametrize("fast", [True, False])
def test_an_old_llama_tokenizer_is_repaired(fast, old_llama, dump, train, export):
    folder, pieces = old_llama
    flags = {"model_name_or_path": folder, "use_fast_tokenizer": fast}
    (line,) = dump([{"text": "Owls sleep by day."}], stage="pt", **flags)
    assert line["input_ids"] == [1, *pieces.encode("Owls sleep by day."), 2]
    result = train(**flags)
    assert result.tokenizer.is_fast == fast
    exported = export(result)
    assert AutoTokenizer.from_pretrained(exported).encode("Owls sleep.") == [1, *pieces.encode("Owls sleep.")]
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [2]


def test_a_tokenizer_with_no_slow_form_says_so(train):
    with pytest.raises(UsageError, match="has only a fast tokenizer"):
        train(use_fast_tokenizer=False)


def test_missing_end_and_pad_tokens_come_from_the_vocabulary(train, tmp_path):
    tokenizer = make_tokenizer(template=None, eos=None)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    saved = AutoTokenizer.from_pretrained(train(tokenizer_name_or_path=tmp_path / "tokenizer").output_dir)
    assert saved.eos_token == saved.pad_token == END
    assert saved.get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("stage", ["pt", "sft", "rm", "ppo"])
def test_special_tokens_in_the_data_can_be_split(stage, dump, rm_run):
    text, tokenizer = f"Say {END}{START} now", make_tokenizer()
    pair = {"prompt": text, "chosen": "a", "rejected": "b"}
    row = {"pt": {"text": text}, "sft": chat(text, "No.")}.get(stage, pair)
    flags = {"stage": stage, "reward_model": rm_run if stage == "ppo" else None}
    served, split = (
        dump([row], split_special_tokens=is_split, **flags)[0]["input_ids"] for is_split in (False, True)
    )
    assert tokenizer.decode(split) == tokenizer.decode(served)
    assert [served.count(token) - split.count(token) for token in (2, 3)] == [1, 1]
