"""GGUF exports, in real llama.cpp and real Ollama."""

import shutil

import pytest
from transformers import AutoTokenizer

import llmtune
from legacy import save_with_sentencepiece
from llmtune.commands.export.gguf import converters, llama_cpp, writer
from llmtune.data.chat.templates import built_in
from llmtune.errors import UsageError
from tiny import CHATS, chat
from trained_by_heart import PUBLISHED, TICKETS, as_object

OLLAMA, HUB = pytest.mark.servers("ollama"), pytest.mark.hub(PUBLISHED)


def with_llama_cpp(test):
    return pytest.mark.usefixtures("forked_converter")(
        pytest.mark.servers("llama-quantize", "llama-server")(test)
    )


def assert_same_prompts(ask, run):
    """Ollama shows the text that it renders, and counts the tokens that it makes of that."""
    tokenizer = AutoTokenizer.from_pretrained(run)
    for row in (chat("Hi"), chat("Hi", "Ho", "And?"), chat("Hi", "Ho", "And?", system="Other rules.")):
        options = {"conversation": row["messages"], "add_generation_prompt": True}
        text, ids = (
            tokenizer.apply_chat_template(**options, tokenize=False),
            tokenizer.apply_chat_template(**options)["input_ids"],
        )
        rendered = ask(row["messages"], _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered in (text, text.removeprefix(tokenizer.bos_token))
        assert ask(row["messages"], options={"num_predict": 1})["prompt_eval_count"] == len(ids)


@with_llama_cpp
@OLLAMA
@HUB
@pytest.mark.parametrize("kind", ["q4_k_m", "f16"])
def test_ollama_answers_as_the_run_does(kind, served_router, export, ollama, capsys):
    folder = export(served_router, export_format="gguf", gguf_type=kind, dataset=TICKETS)
    assert "on 4 prompts of data in memory, 4 greedy completions equal the run's" in capsys.readouterr().out
    assert sorted(path.name for path in folder.iterdir()) == [
        "Modelfile",
        "README.md",
        "llmtune_export.json",
        f"router-{kind}.gguf",
    ]
    assert_same_prompts(ask := ollama(folder), served_router)
    for ticket in TICKETS:
        reply = ask([{"role": "user", "content": ticket["text"]}])
        assert (reply["message"]["content"], reply["done_reason"]) == (as_object(ticket), "stop")
    with pytest.raises(UsageError, match="is in GGUF, which only `llmtune serve` takes"):
        llmtune.load(folder)


@with_llama_cpp
@OLLAMA
@HUB
@pytest.mark.parametrize("template", ["llama3", "default"])
def test_another_template_and_awkward_instructions_reach_ollama(
    template, served_router, train, export, ollama
):
    system = 'Say """ and {{ .Prompt }} \\ "é"\nPARAMETER seed 1'
    flags = {"template": template, "system_prompt": system, "source_prefix": "Q: ", "max_steps": 1}
    run = train(model_name_or_path=served_router.parent / "base", **flags).output_dir
    assert_same_prompts(ollama(export(run, export_format="gguf")), run)


@with_llama_cpp
@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_a_fully_tuned_sentencepiece_model_converts_and_agrees(family, train, export, tmp_path, capsys):
    base = save_with_sentencepiece(tmp_path / "base", family)
    export(
        train(
            model_name_or_path=base,
            finetuning_type="full",
            template="gemma",
            max_steps=60,
            learning_rate=3e-3,
        ),
        gguf_type="f32",
    )
    assert (
        f"on {len(CHATS)} prompts of chats.jsonl, {len(CHATS)} greedy completions equal"
        in capsys.readouterr().out
    )


@with_llama_cpp
@HUB
def test_a_file_that_builds_other_prompts_is_not_kept(served_router, export, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "_tokenizer_switches", lambda *_: {"add_bos_token": True})
    run = shutil.copytree(served_router, tmp_path / "run")
    (run / "chat_template.jinja").write_text(built_in("default"))
    with pytest.raises(
        UsageError, match=r"llama\.cpp builds another prompt .* llama\.cpp has \['<\|im_start\|>'"
    ):
        export(run, gguf_type="f16", export_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@with_llama_cpp
@HUB
def test_a_file_with_other_weights_is_not_kept(served_router, export, monkeypatch):
    monkeypatch.setattr("llmtune.models.loading.adapters._add_update", lambda layer: None)
    monkeypatch.setattr("llmtune.commands.export.export.require_close", lambda *_: 1)
    monkeypatch.setattr("llmtune.commands.export.export.require_tuning", lambda *_: True)
    with pytest.raises(UsageError, match="chooses the run's token only"):
        export(served_router, gguf_type="f16")


@with_llama_cpp
def test_a_tokenizer_that_llama_cpp_does_not_know_is_refused_before_merging(sft_run, export, monkeypatch):
    monkeypatch.setattr("llmtune.commands.export.export.save_merged", None)
    with pytest.raises(UsageError, match=r"(?s)converter failed.*pre-tokenizer was not recognized"):
        export(sft_run, gguf_type="q8_0")


@with_llama_cpp
def test_a_download_with_another_hash_is_not_used(sft_run, export, monkeypatch, tmp_path):
    monkeypatch.setattr(converters, "CONVERTERS", (converters.CONVERTERS[0]._replace(sha256="0" * 64),))
    with pytest.raises(UsageError, match=r"(?s)pip failed.*--llama_cpp_dir"):
        export(sft_run, gguf_type="q8_0", cache_dir=tmp_path / "cache")
    assert {path.name for path in (tmp_path / "cache" / "llmtune").iterdir() if path.is_dir()} <= {"digests"}


def test_what_to_install_is_said_before_the_model_is_opened(export, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(
        UsageError, match=r"llama-quantize and llama-server, .*conda install -c conda-forge llama\.cpp"
    ):
        export("no-model", export_format="gguf", gguf_type="Q4_K_M")
    with pytest.raises(UsageError, match="llama-server, which cannot be found in --llama_cpp_dir"):
        export("no-model", gguf_type="f16", llama_cpp_dir=tmp_path)


def test_the_converter_of_a_checkout_is_used_and_nothing_is_fetched(sft_run, export, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # as in a job of the web app
    (tmp_path / llama_cpp.CONVERTER).write_text("import beside_it")
    (tmp_path / "beside_it.py").write_text("raise SystemExit('This is the checkout.')")
    (tmp_path / "llama-quantize").touch(0o755)
    monkeypatch.setattr(llama_cpp, "_fetch", None)
    with pytest.raises(UsageError, match="This is the checkout"):
        export(sft_run, gguf_type="f16", verify_gguf=False, llama_cpp_dir=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gguf_type": "q4"}, "--gguf_type cannot be 'q4'"),
        ({"gguf_type": "f16", "export_format": "transformers"}, "--gguf_type has no effect"),
        ({"gguf_type": "f16", "export_size": 1}, "--export_size has no effect"),
        ({"gguf_type": "f16", "export_dtype": "float32"}, "--export_dtype has no effect"),
        ({"dataset": "x.csv"}, "--dataset has no effect"),
        ({"gguf_type": "f16", "verify_gguf": False}, "A reward model cannot be exported as GGUF"),
    ],
)
def test_a_mistake_is_named(flags, message, export, rm_run, tmp_path, monkeypatch):
    (tmp_path / "llama-quantize").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=message):
        export(rm_run, **flags)


@pytest.mark.parametrize(
    ("printed", "package", "releases"),
    [
        ("version: 9600 (abc1234)", None, ["0.3.28", "0.3.31"]),
        ("version: 8064 (Debian)", None, ["0.3.23"]),
        ("version: 0.5.2-dev (build 11100, commit abc1234)", None, ["0.3.36", "0.3.38"]),
        ("version: 1 (3c585b3)", "llama.cpp-9222-cpu_mkl_h261e0c4_0.json", ["0.3.23", "0.3.24"]),
        ("version: 0 (unknown)", None, ["0.3.38"]),
    ],
)
def test_the_converter_is_of_the_programs_version(printed, package, releases, tmp_path):
    for name in ("bin/llama-quantize", "bin/llama-server", f"conda-meta/{package}"):
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\necho '{printed}' >&2")
        file.chmod(0o755)
    version = llama_cpp.LlamaCpp(str(tmp_path), None).version
    assert [converter.release for converter in converters.converters_for(version)] == releases
