"""From rows with pictures, in every shape and from every source, to the ids that the model's own processor gives."""

import base64
import io
import json
import os
import re
import struct
import threading
import time
import tracemalloc
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import headway
from headway.cli import flags as cli_flags
from headway.config import settings
from headway.data import pictures
from headway.data.renderer import Renderer
from headway.data.rows import Rows
from headway.model_ref import ModelRefs, locate
from headway.picture import Picture
from kit import vision
from kit.families import READS_PICTURES
from kit.vision import png

A, B = png(1), png(2, 40, 30)
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": parts[0] if isinstance(parts[0], str) else list(parts)}]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def pil(data):
    return Image.open(io.BytesIO(data))


def read(data, **given):
    config = settings.load(None, {"model": "m", "data": data, "rewards": ["length"]} | given)
    return Rows(config.data, "prompt", dialect=config.data_dialect)


def renderer(model, rows, **given):
    config = settings.load(None, {"model": model, "data": ["x"], "rewards": ["length"]} | given)
    source = locate(model, "model")
    return Renderer(config, ModelRefs(policy=source, tokenizer=source), rows.first_with_pictures)


def task_of(model, row, **given):
    rows = read([row], **given)
    return renderer(model, rows, **given).task(rows, 0)


def pixels(task):
    return [placed.picture.open().tobytes() for placed in task.pictures]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for place in (tmp_path, tmp_path / "set"):
        (place / "a.png").write_bytes(A if place == tmp_path else B)
        (place / "b.png").write_bytes(B if place == tmp_path else A)
    return tmp_path


@pytest.mark.parametrize("kind", READS_PICTURES)
def test_ids_are_those_of_the_models_own_processor(tiny, kind):
    messages = [{"role": "system", "content": "Look."}, *user(text("Is "), IMAGE, IMAGE, text("\nlike it?"))]
    rows = read([{"prompt": messages, "images": ["a.png", "b.png"]}])
    made = renderer(tiny(kind), rows)
    task = made.task(rows, 0)
    rendered = made.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    expected = made.processor.inner(text=[rendered], images=[[pil(A), pil(B)]], add_special_tokens=False)
    assert task.prompt_ids.tolist() == list(expected["input_ids"][0])
    inside = np.zeros(len(task.prompt_ids), bool)
    for _, start, stop in task.pictures:
        inside[start:stop] = True
    assert made.processor.token_id not in task.prompt_ids[~inside]
    assert made.processor.collapsed(task.prompt_ids.tolist(), task.pictures) == made.encode(rendered)


SHAPES = {
    "TRL, string content": {"prompt": user("Same?"), "images": ["a.png", "b.png"]},
    "TRL, blocks": {"prompt": user(IMAGE, IMAGE, text("Same?")), "images": [A, data_url(B)]},
    "PIL images": {"prompt": user("Same?"), "images": [pil(A), pil(B).convert("RGBA")]},
    "structs": {"prompt": user("Same?"), "images": [{"bytes": A, "path": "x"}, {"bytes": None, "path": "b.png"}]},
    "verl": {"prompt": user("<image><image>Same?"), "images": [{"image": "a.png"}, Path("b.png")]},
    "parts": {"prompt": user(IMAGE | {"image": pil(A)}, IMAGE | {"path": "b.png", "text": None}, text("Same?"))},
    "OpenAI": {
        "prompt": user(
            {"type": "image_url", "image_url": {"url": data_url(A)}},
            {"type": "input_image", "image_url": data_url(B)},
            text("Same?"),
        )
    },
    "a part and a column": {"prompt": user(IMAGE | {"image": A}, IMAGE, text("Same?")), "image": "b.png"},
    "ms-swift": {"messages": user("<image><image>Same?"), "images": ["a.png", base64.b64encode(B).decode()]},
    "text": {"prompt": "Same?", "images": ["a.png", "b.png"]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_row_shape_gives_the_same_task(tiny, shape):
    dialect = "swift" if shape == "ms-swift" else "plain"
    task = task_of(tiny("qwen2_5_vl"), SHAPES[shape], chat=True, data_dialect=dialect)
    expected = task_of(tiny("qwen2_5_vl"), SHAPES["TRL, string content"])
    assert task.prompt_ids.tolist() == expected.prompt_ids.tolist()
    assert pixels(task) == [pil(A).tobytes(), pil(B).tobytes()]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("Hi", "[]Hi"), ("Hi <image>!", "Hi []!"), ("Hi <|vision_start|><|image_pad|><|vision_end|>", "Hi []")],
)
def test_a_text_prompt_gets_its_picture_with_no_template(tiny, prompt, expected):
    rows = read([{"prompt": prompt, "image": "a.png"}])
    made = renderer(tiny("qwen2_5_vl"), rows)
    task = made.task(rows, 0)
    shown = re.sub(r"<\|vision_start\|>(<\|image_pad\|>){6}<\|vision_end\|>", "[]", made.decode(task.prompt_ids))
    assert (task.prompt, shown) == (prompt, expected)


def write_table(kind):
    """Write three rows, with two pictures, none and one. Relative paths are those of the file's own folder."""
    import datasets

    prompts, files = ["Two", "None", "One"], [["b.png", "a.png"], [], ["a.png"]]
    structs = [[{"bytes": Path("set", name).read_bytes(), "path": None} for name in names] for names in files]
    if kind == "jsonl":
        lines = [json.dumps({"prompt": prompt, "images": names}) for prompt, names in zip(prompts, files, strict=True)]
        Path("set/rows.jsonl").write_text("\n".join(lines))
    elif kind == "csv":
        Path("set/rows.csv").write_text("prompt,images\nTwo,\"['b.png', 'a.png']\"\nNone,\nOne,a.png")
    elif kind == "parquet":
        pq.write_table(pa.table({"prompt": prompts, "images": structs}), "set/rows.parquet")
    else:
        features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
        dataset = datasets.Dataset.from_dict({"prompt": prompts, "images": structs}, features)
        return dataset.select([2, 1, 0]).select([2, 1, 0])
    return f"set/rows.{kind}"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "dataset"])
def test_every_source_gives_the_files_own_bytes(tiny, kind):
    rows = read(write_table(kind))
    made = renderer(tiny("idefics3"), rows)
    found = [[placed.picture.data for placed in made.task(rows, n).pictures] for n in range(3)]
    assert found == [[A, B], [], [B]]
    assert rows.store.summary.warnings == []


def png_header(width, height):
    """Return a PNG that claims this size, and has hardly any pixels."""
    head = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + head + struct.pack(">I", zlib.crc32(head)) + A[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, 'in "image", the picture gone.png cannot be read at /'),
        ({"image": "gone.jfif "}, "cannot be read at /"),
        ({"image": "no-ending"}, "has 'no-ending' in \"image\", which is not the name of an image file"),
        ({"image": "pipe.png"}, "pipe.png is not a file"),
        ({"image": "huge.png"}, "huge.png is over 32 MB"),
        ({"image": A[:-200]}, "the picture is damaged"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0"}, "is none of PNG, JPEG"),
        ({"image": png_header(9000, 9000)}, "has 9000 x 9000 pixels, over 64 million"),
        ({"image": png_header(90_000, 90_000)}, "has over 64 million pixels"),
        ({"image": "data:image/png;base64,A"}, "is not valid base64"),
        ({"prompt": user(IMAGE | {"image": "gone.png"})}, "in message 1, the picture gone.png"),
        ({"prompt": user(IMAGE)}, "empty image parts in the prompt is 1, and that of pictures"),
        ({"prompt": "<image><image>", "image": A}, "<image> tags in the prompt is 2"),
        ({"prompt": user("<image>"), "images": [A, B]}, "<image> tags in the prompt is 1"),
        ({"prompt": user("<image>"), "images": []}, "has <image> in its prompt, but no picture"),
    ],
)
def test_a_bad_picture_names_its_row(row, message):
    os.mkfifo("pipe.png")
    with open("huge.png", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(headway.InputError, match=rf"data\[1\].*{re.escape(message)}") as raised:
        read([{"prompt": "Fine", "image": A}, {"prompt": "Bad"} | row])
    assert len(str(raised.value)) < 400


def test_16_bit_grey_is_scaled_and_32_bits_are_refused():
    grey = Image.fromarray(np.array([[300, 30_000, 60_300]], np.uint16))
    file = io.BytesIO()
    grey.save(file, "PNG")
    for image in (grey, file.getvalue()):
        picture = read([{"prompt": "Look", "image": image}])[0]["image"]
        assert np.asarray(picture.open())[0, :, 0].tolist() == [1, 117, 235]
    with pytest.raises(headway.InputError, match="32 bits a pixel"):
        read([{"prompt": "Look", "image": grey.convert("F")}])


def test_ms_swifts_inline_pictures_are_read():
    row = read([{"query": f"Is <img>{data_url(A)}</img> red?"}], data_dialect="swift")[0]
    assert row["prompt"] == user(text("Is "), IMAGE | {"image": Picture.of(A)}, text(" red?"))


@pytest.mark.parametrize(
    ("kind", "flags", "parts"),
    [
        ("idefics3", "do_image_splitting false", 4),
        ("idefics3", "image_seq_len 1", 3),
        ("qwen3_vl", "max_pixels 256", 4),
        ("gemma3", "do_pan_and_scan true pan_and_scan_min_crop_size 16 pan_and_scan_max_num_crops 2", 48),
    ],
)
def test_processor_options_from_the_command_line_take_effect(tiny, kind, flags, parts):
    words = [f"--images.processor.{word}" if n % 2 == 0 else word for n, word in enumerate(flags.split())]
    given = cli_flags.parse(words)
    given["images"]["processor"] |= {"pan_and_scan_min_ratio_to_activate": 1.2} if kind == "gemma3" else {}
    made = renderer(tiny(kind), read([{"prompt": "Look", "image": A}]), **given)
    assert made.processor.expansion(Picture.of(png(0, 64, 16))).parts == parts


def test_a_damaged_pil_image_names_its_row():
    with pytest.raises(headway.InputError, match=r"data\[1\].*is damaged"):
        read([{"prompt": "Fine"}, {"prompt": "Bad", "image": pil(A[:-200])}])


def test_rows_that_never_had_pictures_are_read_as_they_were(tiny):
    given = [{"prompt": "What is <image>?", "image": "python:3.11", "images": [], "image_path": "a.png"}]
    rows = read(given)
    assert (rows[0], rows.first_with_pictures) == (given[0], None)
    with mock.patch("headway.data.renderer.Processor", side_effect=AssertionError):
        assert renderer(tiny("idefics3"), rows).task(rows, 0).pictures == ()


def test_a_text_only_model_is_refused(tiny):
    with pytest.raises(headway.InputError, match=r"data\[0\] has a picture, and .* reads only text"):
        task_of(tiny(), {"prompt": "Hi", "image": A})


def test_a_picture_that_the_processor_refuses_names_its_row(tiny):
    with pytest.raises(headway.InputError, match=r"data\[0\] cannot be used: .*aspect ratio"):
        task_of(tiny("qwen2_5_vl"), {"prompt": "Hi", "image": png(0, 900, 2)})


@pytest.mark.parametrize("tokenizers_own", [None, "{{ messages[0].content }}"])
def test_the_processors_template_is_used(tiny, tmp_path, tokenizers_own):
    model = Path(vision.write(tmp_path / "model", "idefics3"))
    (model / "chat_template.json").write_text(json.dumps({"chat_template": vision.template("<image>")}))
    (model / "chat_template.jinja").unlink()
    tokenizer = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": tokenizers_own}))
    row = {"prompt": user("Hi"), "image": A}
    assert task_of(str(model), row).prompt_ids.tolist() == task_of(tiny("idefics3"), row).prompt_ids.tolist()


def test_a_template_that_knows_no_parts_still_shows_the_picture(tiny):
    row = {"prompt": user("Hi"), "image": A}
    for_text = vision.models.TEMPLATE
    expected = task_of(tiny("qwen2_5_vl"), row).prompt_ids.tolist()
    assert task_of(tiny("qwen2_5_vl"), row, chat_template=for_text).prompt_ids.tolist() == expected


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_truncating_never_cuts_a_picture(tiny, kind):
    rows = read([{"prompt": "a<image>b<image>c", "images": [A, B]}])
    made = renderer(tiny(kind), rows, long_prompts="truncate")
    whole = made.task(rows, 0)
    marker, kept = made.processor.marker, set()
    for made.limit in range(1, len(whole.prompt_ids) + 1):
        task = made.task(rows, 0)
        assert len(task.prompt_ids) <= made.limit
        assert pixels(task) == pixels(whole)[2 - len(task.pictures) :]
        kept.add(made.decode(made.processor.collapsed(task.prompt_ids.tolist(), task.pictures)).replace(marker, "#"))
    assert kept == {"c", "#c", "b#c", "#b#c", "a#b#c"}
    assert made.first_cropped == "data[0]"


def test_rows_with_one_text_and_different_pictures_are_different_prompts():
    train, held_out = read([{"prompt": "Count", "image": png(n % 10)} for n in range(20)]).split(0.2)
    sides = [{side[n]["image"] for n in range(len(side))} for side in (train, held_out)]
    assert (len(sides[0]), len(sides[1]), sides[0] & sides[1]) == (8, 2, set())


def test_the_cache_outlives_a_picture_and_notices_an_edit(folder):
    Path("rows.jsonl").write_text('{"prompt": "x", "image": "a.png"}\n' * 3)

    def cached():
        return Rows("rows.jsonl", "prompt", cache=folder / "cache")

    first = cached()
    (copy,) = folder.glob("cache/*.pictures")
    assert copy.read_bytes() == A
    Path("a.png").write_bytes(B)
    assert (cached()[0]["image"].data, cached().digest == first.digest) == (B, False)
    Path("a.png").unlink()
    assert cached()[2]["image"].data == B
    copy.write_bytes(bytes(len(B)))
    with pytest.raises(headway.InputError, match="is damaged"):
        cached()[0]


def test_pictures_are_not_held_in_memory():
    file = io.BytesIO()
    Image.new("RGB", (600, 600)).save(file, "BMP")
    files = [file.getvalue()[:-1] + bytes([n]) for n in range(100)]
    pq.write_table(pa.table({"prompt": ["x"] * 100, "image": files}), "rows.parquet", use_dictionary=False)
    del files
    tracemalloc.start()
    try:
        rows = Rows("rows.parquet", "prompt")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(rows), held < 5e6, peak < 50e6) == (100, True, True)  # of 108 MB


def test_a_rotated_or_transparent_picture_reaches_servers_as_the_model_sees_it():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pil(A).save(file, "JPEG", exif=exif)
    rotated = Picture.of(file.getvalue())
    clear = pictures.PictureReader(pictures.Urls()).read(Image.new("RGBA", (2, 2)))
    assert (rotated.open().size, clear.open().getpixel((0, 0))) == ((16, 24), (255, 255, 255))
    for picture in (rotated, clear):
        assert pil(base64.b64decode(picture.data_url().partition(",")[2])).tobytes() == picture.open().tobytes()
    assert Picture.of(A).data_url() == data_url(A)


@pytest.fixture
def site():
    """A server of pictures. `site.asked` lists the paths that were requested."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            server.asked.append(self.path)
            self.send_response({"/gone": 404, "/moved": 302}.get(self.path, 200))
            self.send_header("Location", "/a")
            self.end_headers()
            try:
                while self.path in ("/endless", "/slow"):
                    self.wfile.write(bytes(1 << 20 if self.path == "/endless" else 1))
                    time.sleep(0.05 * (self.path == "/slow"))
                self.wfile.write(A)
            except OSError:
                return

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_no_url_is_fetched_unless_allowed(site):
    import datasets

    rows = [{"prompt": "x", "image": f"{site.url}/moved"}]
    for data in (rows, datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())):
        with pytest.raises(headway.InputError, match=r"data\[0\].*/moved is a URL.*images.urls"):
            Rows(data, "prompt")
    assert site.asked == []
    assert Rows(rows, "prompt", urls=pictures.Urls(True, 5))[0]["image"].data == A


@pytest.mark.parametrize(
    ("path", "seconds", "message"),
    [("gone", 20, "answered 404"), ("endless", 20, "is over 32 MB"), ("slow", 0.3, "did not arrive in 0.3 s")],
)
def test_a_download_is_bounded(site, path, seconds, message):
    with pytest.raises(headway.InputError, match=rf"data\[0\].*/{path} .*{message}"):
        Rows([{"prompt": "x", "image": f"{site.url}/{path}"}], "prompt", urls=pictures.Urls(True, seconds))


def test_line_breaks_that_merge_with_gemmas_are_given_back_to_a_server(tmp_path):
    """Gemma puts two line breaks either side of a picture, and has one token for any number of them."""
    model = vision.write(tmp_path / "model", "gemma3")
    rows = read([{"prompt": "a\n<image><image>\nb", "images": [A, B]}])
    made = renderer(model, rows)
    made.tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    ids, placed = made.encode_with("a\n<start_of_image><start_of_image>\nb", [Picture.of(A), Picture.of(B)])
    assert made.encode("\n" * 4)[0] in ids
    assert made.processor.collapsed(ids, placed) == made.encode("a\n<start_of_image><start_of_image>\nb")
