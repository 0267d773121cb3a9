"""Images as people give them must train as a clean file does, and bad ones are named before weights load."""

import base64
import functools
import io
import re
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy
import pandas
import pytest
from PIL import Image
from transformers import TrainerCallback

import llmtune
from llmtune import UsageError
from llmtune.data.images import ids
from llmtune.data.images.store import ImageStore
from mishaps import Crash
from processes import as_flags, finish, start
from reference import curve
from tiny import CHATS, write_records
from tiny_vision import RECORDS, load_stock, picture, stock_inputs

IMAGE, REPLY = picture(0), {"role": "assistant", "content": "Sea."}


def encoded(image=IMAGE, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(content, **further):
    return {"messages": [{"role": "user", "content": content}, REPLY], **further}


def with_part(part, **further):
    return asking([part, {"type": "text", "text": "What?"}], **further)


@pytest.fixture
def check(vision_model, tmp_path):
    """Checks records, which go into a file beside a.png if they are JSON."""
    (folder := tmp_path / "data").mkdir()
    IMAGE.save(folder / "a.png")

    def run(data, in_file=True, family="idefics3", **flags):
        data = write_records(folder / "set.jsonl", data) if in_file else data
        return llmtune.check(
            **{"model_name_or_path": vision_model(family), "dataset": data, "use_cpu": True} | flags
        )

    run.folder = folder
    return run


def first(checked):
    [sample] = checked.example(0)
    return sample.spans, [image.tobytes() for image in sample.images]


BASE64 = base64.b64encode(encoded()).decode()
LAYOUTS = {
    "trl": with_part({"type": "image"}, images=["a.png"]),
    "trl, plain text": asking("What?", image="a.png"),
    "transformers": with_part({"type": "image", "path": "a.png"}),
    "base64": with_part({"type": "image", "base64": BASE64}),
    "OpenAI": with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}),
    "OpenAI's responses": with_part({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}),
    "Anthropic": with_part({"type": "image", "source": {"type": "base64", "data": BASE64}}),
    "LLaMA-Factory": asking("<image>What?", images=["a.png"]),
    "Ollama": {"messages": [{"role": "user", "content": "What?", "images": ["a.png"]}, REPLY]},
    "Alpaca": {"instruction": "<image>What?", "output": "Sea.", "Images": '["a.png"]'},
    "ShareGPT": {
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Sea."}],
    },
}


def test_every_layout_gives_the_same_example(check):
    checked = check(list(LAYOUTS.values()))
    assert not checked.warnings and checked.findings["duplicates"] == len(LAYOUTS) - 1
    spans, images = first(checked)
    assert images == [IMAGE.tobytes()] and spans[1] == ("Sea.<|im_end|>", True)


def test_every_container_gives_the_same_example(check):
    record, folder = {"prompt": "What?", "completion": "Sea."}, check.folder
    expected = first(check([record | {"image": "a.png"}]))
    hub = datasets.Dataset.from_list([record | {"images": [IMAGE]}])
    hub.to_parquet(folder / "set.parquet")
    (folder / "set.csv").write_text("prompt;completion;Photo\nWhat?;Sea.; a.png\n")
    frame = pandas.DataFrame([record | {"image": IMAGE}])
    for data in (
        hub,
        folder / "set.parquet",
        frame,
        [record | {"image": IMAGE}],
        [record | {"image": encoded()}],
    ):
        assert first(check(data, in_file=False)) == expected
    assert first(check(folder / "set.csv", in_file=False, images_column="photo")) == expected
    assert first(check([record | {"image": "a.png"}] * 2, preprocessing_num_workers=2)) == expected


def test_a_url_is_fetched_only_with_the_flag(check):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=check.folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(UsageError, match=r"line 1: .* Add --fetch_image_urls"):
            check([asking("What?", image=f"{url}/a.png")])
        assert first(check([asking("What?", image=f"{url}/a.png")], fetch_image_urls=True))[1] == [
            IMAGE.tobytes()
        ]
        with pytest.raises(UsageError, match=r"line 1: cannot download .*404"):
            check([asking("What?", image=f"{url}/b.png")], fetch_image_urls=True)
        server.shutdown()


def test_an_image_is_read_as_a_person_sees_it(check):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned
    ramp = numpy.arange(256, dtype="uint8").reshape(16, 16)
    kinds = {
        "turned.png": (encoded(IMAGE.transpose(Image.ROTATE_90), exif=exif), IMAGE),
        "clear.png": (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), Image.new("RGB", (8, 8), "white")),
        "clear.gif": (
            encoded(Image.new("P", (8, 8)), "GIF", transparency=0),
            Image.new("RGB", (8, 8), "white"),
        ),
        "grey.png": (encoded(Image.fromarray(ramp)), Image.fromarray(numpy.dstack([ramp] * 3))),
        "deep.png": (
            encoded(Image.fromarray(ramp.astype("uint16") * 257)),
            Image.fromarray(numpy.dstack([ramp] * 3)),
        ),
        "ink.tif": (
            encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF"),
            Image.new("RGB", (8, 8), "cyan"),
        ),
    }
    for name, (content, _) in kinds.items():
        (check.folder / name).write_bytes(content)
    seen = check([asking("What?", images=list(kinds))]).example(0)[0].images
    for image, (name, (_, expected)) in zip(seen, kinds.items(), strict=True):
        assert numpy.array_equal(image, expected), name


BAD = {
    "there is no image .*b.png": asking("What?", image="b.png"),
    "cut.png is damaged": asking("What?", image="cut.png"),
    "set.jsonl is damaged, or is none of JPEG": asking("What?", image="set.jsonl"),
    "huge.png has more than 80,000,000 pixels": asking("What?", image="huge.png"),
    "film.gif has several frames": asking("What?", image="film.gif"),
    "has 2 <image> marks .* 'images' has 1": asking("<image><image>What?", images=["a.png"]),
    "has 1 <image> marks .* 'images' has 2": asking("<image>What?", images=["a.png"] * 2),
    "has 1 <image> marks .* 'images' has 0": with_part({"type": "image"}),
    "image token <image>, and there is no image": asking("<image>What?"),
    "model's image token <image>, and there is no image": asking("What is <image> here?"),
    "must be a path": asking("What?", images=[7]),
    "'videos' holds media": asking("What?", videos=["a.mp4"]),
    "part of type 'input_audio'": with_part({"type": "input_audio"}),
    "a model cannot write": {"prompt": "Draw.", "completion": [{"type": "image", "image": "a.png"}]},
}


def test_a_bad_image_is_named_with_its_line(check):
    (check.folder / "cut.png").write_bytes(encoded()[:-200])
    Image.new("1", (10_000, 9_000)).save(check.folder / "huge.png")
    IMAGE.save(check.folder / "film.gif", save_all=True, append_images=[picture(1)])
    records = [asking("Hello"), *BAD.values()]
    with pytest.raises(UsageError, match=r"set.jsonl, line 2: there is no image"):
        check(records)
    [report] = check(records, skip_bad_rows=True).findings["data"]
    for line, (problem, pattern) in enumerate(zip(report["bad_rows"], BAD, strict=True), 2):
        assert re.search(f"line {line}: .*{pattern}", problem), problem


def test_the_cache_notices_a_changed_image(check):
    data = write_records(check.folder / "same.jsonl", [asking("What?", image="a.png")])
    assert first(check(data, in_file=False))[1] == [IMAGE.tobytes()]
    picture(1).save(check.folder / "a.png")
    checked = check(data, in_file=False)
    assert first(checked)[1] == [picture(1).tobytes()]
    (check.folder / "a.png").unlink()
    with pytest.raises(UsageError, match=r"a.png has changed or gone"):
        first(checked)
    with pytest.raises(UsageError, match="line 1: there is no image"):
        check(data, in_file=False)


def test_the_same_file_in_another_folder_has_that_folders_images(check, tmp_path, monkeypatch):
    for seed in (0, 1):
        (folder := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(folder)
        picture(seed).save("a.png")
        write_records(folder / "set.jsonl", [asking("What?", image="a.png")])
        assert first(check("set.jsonl", in_file=False))[1] == [picture(seed).tobytes()]


STREAM = {"streaming": True, "buffer_size": 2, "per_device_train_batch_size": 2, "num_train_epochs": None}


def files_in(cache):
    return [path for path in (cache / "llmtune" / "images").rglob("*") if path.is_file()]


@pytest.mark.parametrize("in_files", [False, True])
def test_a_stream_keeps_few_images_and_leaves_none(in_files, vision_model, train, tmp_path):
    images, counts = [picture(seed) for seed in range(16)], []
    for seed in range(16 * in_files):
        images[seed].save(path := tmp_path / f"{seed}.png")
        images[seed] = str(path)

    class Counting(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(len(files_in(tmp_path)))

    flags = {"model_name_or_path": vision_model(), "cache_dir": tmp_path, "val_size": 2, "max_steps": 10}
    result = train([Counting()], dataset=[asking("What?", image=image) for image in images], **STREAM | flags)
    # An image takes an entry, and a file if it is none. The lock and the start-up sample take three.
    # The eight images are the held-out ones, and those of the first window and the last two.
    assert len(counts) == 10 and max(counts) == 3 + 8 * (1 if in_files else 2)
    assert result.metrics["eval_loss"] > 0 and not files_in(tmp_path)
    assert not in_files or len(list(tmp_path.glob("*.png"))) == 16


def test_a_stream_of_prompts_with_images_resumes(vision_model, train, tmp_path):
    def brightness(completions, image, **_):
        return [
            picture.getpixel((0, 0))[0] * len(text) for text, picture in zip(completions, image, strict=True)
        ]

    flags = STREAM | {"stage": "grpo", "model_name_or_path": vision_model(), "cache_dir": tmp_path}
    flags |= {"dataset": [{"prompt": "What?", "image": picture(seed)} for seed in range(10)], "max_steps": 4}
    flags |= {"reward_funcs": [brightness], "num_generations": 2, "max_new_tokens": 3, "save_steps": 2}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(3)], output_dir=tmp_path / "run", **flags)
    assert not files_in(tmp_path)
    assert curve(train(output_dir=tmp_path / "run", **flags).history) == curve(train(**flags).history)


def test_a_stream_deletes_the_images_of_a_killed_run_and_not_of_a_live_one(tmp_path):
    live = ImageStore(tmp_path)
    live.open_scratch()
    file = live.file_for(b"live", tmp_path)
    (left := tmp_path / f"stream-{'0' * 32}" / "0").mkdir(parents=True)
    left.parent.with_suffix(".lock").touch()
    ImageStore(tmp_path).open_scratch().close()
    assert file.is_file() and not left.parent.exists()


def test_images_far_past_the_cutoff_change_nothing(check):
    def record(words):
        later = [{"role": "user", "content": "Look. " * words + "<image>"}, REPLY]
        return {"messages": asking("<image>What?")["messages"] + later, "images": ["a.png"] * 2}

    cutoff = check([asking("What?", image="a.png")]).tokens + 5
    assert first(check([record(20_000)], cutoff_len=cutoff)) == first(check([record(20)], cutoff_len=cutoff))


def test_no_cut_splits_an_image():
    first, second = ids.ids_for(7, 2), ids.ids_for(7, 3)
    sequence = [5, *first, second[0], 6, *second[1:], 5]  # a tile's marker stands inside the second
    assert [ids.end_at_most(sequence, position) for position in range(9)] == [0, 1, 1, 3, 3, 3, 3, 7, 8]
    assert [ids.start_at_least(sequence, position) for position in range(9)] == [0, 1, 3, 3, 7, 7, 7, 7, 8]


def test_the_limits_of_length_keep_images_whole(check):
    uncut = check([RECORDS[5]], in_file=False).example(0)[0]
    cut = check([RECORDS[5]], in_file=False, cutoff_len=uncut.tokens - 30, train_on_prompt=True).example(0)[0]
    assert not cut.images and "image tokens" not in str(cut.spans)
    record = asking("<image>" + "Look at it. " * 20, image="a.png")
    short = check([record], max_source_length=check([asking("<image>Look", image="a.png")]).tokens).example(
        0
    )[0]
    assert short.images and str(short.spans).count("Look") == 1


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_the_bounds_of_an_image_travel_to_the_export(family, vision_model, train, export, check, caplog):
    """Qwen's processor has such settings. For LLaVA's, llmtune scales the image first."""
    records = [asking("What?", image=picture(0, (64, 32)))]
    run = train(model_name_or_path=vision_model(family), dataset=records, image_max_pixels=128).output_dir
    for model in (run, exported := export(run)):
        [sample] = check(records, in_file=False, model_name_or_path=model).example(0)
        assert sample.images[0].size == ((16, 8) if family == "llava" else (64, 32))
    assert ("Scale images before a server gets them" in caplog.text) == (family == "llava")
    chat = with_part({"type": "image", "image": sample.images[0]})["messages"]
    chat[1] = REPLY | {"content": [{"type": "text", "text": REPLY["content"]}]}
    inputs = stock_inputs(load_stock(exported)[1], chat)
    assert inputs["input_ids"].shape[1] == sample.tokens
    assert family == "llava" or inputs["image_grid_thw"].tolist() == [[1, 2, 4]]


def test_the_processors_settings_are_saved(vision_model, train, check):
    flags = {"model_name_or_path": vision_model(), "dataset": RECORDS[:1]}
    run = train(**flags, processor_kwargs='{"do_image_splitting": false}').output_dir
    inputs = stock_inputs(load_stock(run, vision_model())[1], RECORDS[0]["messages"])
    assert inputs["pixel_values"].shape[1] == 1
    assert check(RECORDS[:1], in_file=False, model_name_or_path=run).tokens == inputs["input_ids"].shape[1]
    with pytest.raises(UsageError, match="do_splitting in --processor_kwargs is no setting"):
        train(**flags, processor_kwargs={"do_splitting": False})


def test_what_cannot_take_images_is_refused_before_weights_load(check, chat_model):
    pair = {"prompt": "What?", "chosen": "Sea.", "rejected": "No.", "image": "a.png"}
    seen, plain = [asking("What?", image="a.png")], [asking("What?")]
    for records, flags, problem in (
        (seen, {"model_name_or_path": chat_model}, "line 1: the chat has an image, and .* reads only text"),
        (seen, {"template": "chatml"}, "template"),
        (seen, {"finetuning_type": "prefix"}, "cannot go with --finetuning_type prefix"),
        (seen, {"freeze_language_model": True}, "leaves nothing to train"),
        ([pair], {"stage": "grpo", "reward_model": chat_model}, "reward"),
        (plain, {"freeze_vision_tower": False}, "the data has no images"),
        (plain, {"model_name_or_path": chat_model, "image_max_pixels": 9}, "this model reads only text"),
    ):
        with pytest.raises(UsageError, match=problem):
            check(records, **flags)


@pytest.mark.slow
def test_a_run_on_text_opens_no_processor(vision_model, tmp_path):
    """The other process lacks the tests' stand-in for torchvision, without which Qwen's cannot be opened."""
    flags = {"model": vision_model("qwen3_vl"), "dataset": write_records(tmp_path / "chats.jsonl", CHATS)}
    flags |= {"output_dir": tmp_path / "run", "cache_dir": tmp_path, "max_steps": 1, "use_cpu": True}
    done = finish(start("-m", "llmtune", *as_flags(flags)))
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run/processor_config.json").read_bytes() == (
        flags["model"] / "processor_config.json"
    ).read_bytes()
