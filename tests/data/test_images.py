"""Records with images: the forms that people have, the pixels that they decode to, and what is refused."""

import base64
import io
import json
import os
import struct
import threading
import zlib

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from transformers.utils import is_torchvision_available

from loftshard.base.errors import UserError
from loftshard.data.images.image import Image
from loftshard.data.images.lookahead import Lookahead
from loftshard.data.record import images_in
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import training_sources
from loftshard.data.tokenize.cache import tokenize
from loftshard.data.tokenize.tokenizer import load_tokenizer
from tests.support.images import CHATS, noise, said, save_vision_model, write_records
from tests.support.models import save_tiny_model
from train.data.show import show_data

ANSWER = {"role": "assistant", "content": "A cat."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(*content):
    return {"messages": [{"role": "user", "content": list(content)}, ANSWER]}


def test_every_form_of_a_record_gives_the_same_example(model, tmp_path, monkeypatch):
    import datasets

    png, question = encoded(noise(0, (24, 16))), {"type": "text", "text": "What?"}
    text = base64.b64encode(png).decode()
    url, plain = f"data:image/png;base64,{text}", [{"role": "user", "content": "What?"}, ANSWER]
    forms = [
        asking({"type": "image"}, question) | {"images": ["0.png"]},
        asking({"type": "image", "text": None}, question)
        | {"image": "0.png", "image_url": "https://a.example/"},
        asking({"type": "image", "image": f"file://{tmp_path}/0.png"}, question),
        asking({"type": "image", "path": "0.png"}, question),
        asking({"type": "image_url", "image_url": {"url": url, "detail": "high"}}, question),
        asking({"type": "input_image", "image_url": url}, question),
        asking(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}, question
        ),
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}],
            "images": ["0.png"],
        },
        {"messages": plain, "images": [{"bytes": None, "path": str(tmp_path / "0.png")}]},
        {"messages": [plain[0] | {"images": [text]}, ANSWER]},
        {"prompt": plain[:1], "completion": [ANSWER], "images": ["0.png"]},
        {"question": "What?", "answer": "A cat.", "image": "0.png"},
    ]
    sources = [write_records(tmp_path / "data.jsonl", forms), tmp_path / "data.parquet", tmp_path / "saved"]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"messages": plain, "images": [{"bytes": png, "path": "gone.png"}]}]),
        sources[1],
    )
    columns = {"question": ["What?"], "answer": ["A cat."], "image": [{"bytes": png, "path": None}]}
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(sources[2])
    (tmp_path / "data.csv").write_text('prompt,completion,images\nWhat?,A cat.,"[""0.png""]"\n')
    (folder := tmp_path / "folder" / "train").mkdir(parents=True)
    (folder / "a.png").write_bytes(png)
    (folder / "metadata.jsonl").write_text(
        json.dumps({"file_name": "a.png", "question": "What?", "answer": "A cat."})
    )
    monkeypatch.chdir(model)
    data = [
        tokenize(str(each), model, DataSettings())
        for each in (*sources, tmp_path / "data.csv", folder.parent)
    ]
    first, *others = (each.sequences(index)[0] for each in data for index in range(len(each)))
    ((start, end, image),) = images_in(first)
    assert len(others) == len(forms) + 3 and end - start == 6 and not first.supervised[: end + 1].any()
    for each in others:
        assert np.array_equal(each, first) and [own.image.read() for own in images_in(each)] == [png] == [
            image.read()
        ]
    assert len({each.fingerprint for each in data[1:]}) == 1


def test_any_mode_and_orientation_gives_what_its_rgb_png_gives():
    picture, exif = noise(0, (6, 4)), PIL.Image.Exif()
    exif[0x0112] = 6
    grey, palette, clear = picture.convert("L"), picture.convert("P"), picture.convert("RGBA")
    clear.putpixel((0, 0), (9, 9, 9, 0))
    (white := picture.copy()).putpixel((0, 0), (255, 255, 255))
    # The same orientation, beside a resolution that is text.
    odd = b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    cases = [
        (encoded(picture.rotate(90, expand=True), exif=odd), picture),
        (encoded(picture, exif=b"Exif\0\0unreadable"), picture),
        (encoded(grey.convert("I"), "TIFF"), grey),
        (encoded(picture, "WEBP", lossless=True, save_all=True, append_images=[white]), picture),
        *((encoded(picture, name, lossless=True), picture) for name in ("BMP", "TIFF", "WEBP")),
        (encoded(picture.rotate(90, expand=True), exif=exif), picture),
        (encoded(grey), grey),
        (encoded(PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(palette, "GIF"), palette),
        (encoded(picture.convert("CMYK"), "TIFF"), picture),
        (encoded(clear), white),
    ]
    for content, expected in cases:
        decoded = Image(content).decode()
        assert np.array_equal(decoded, expected.convert("RGB")) and not decoded.getexif()
    assert Image(encoded(picture, "JPEG", exif=exif)).decode().size == (4, 6)


def test_bad_input_is_named_with_its_line(model, tmp_path):
    png, header = encoded(noise(0)), b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    (tmp_path / "cut.jpg").write_bytes(encoded(noise(0), "JPEG")[:-90])
    (tmp_path / "flipped.png").write_bytes(png[:90] + bytes([png[90] ^ 1]) + png[91:])
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    noise(0, (900, 2)).save(tmp_path / "thin.png")
    os.mkfifo(tmp_path / "pipe.png")
    pair = {"prompt": "What?", "completion": "A cat."}
    cases = [
        (pair | {"image": "gone.png"}, "gone.png cannot be read"),
        (pair | {"image": "cut.jpg"}, "cut.jpg cannot be decoded"),
        (pair | {"image": "flipped.png"}, "flipped.png cannot be decoded"),
        (pair | {"image": "data.jsonl"}, "is damaged, or is none of PNG"),
        (pair | {"image": "pipe.png"}, "is not a file"),
        (pair | {"image": "huge.png"}, "over the limit of 80,000,000 pixels"),
        (pair | {"image": "thin.png"}, "refused by the model's processor"),
        (pair | {"image": "https://a.example/cat.png"}, "nothing is fetched"),
        (pair | {"image": "data:image/png;base64,?"}, "not valid Base64"),
        (pair | {"images": ["0.png", None]}, "neither a path"),
        (pair | {"image_1": "0.png"}, "only one column of images"),
        (pair | {"image": "0.png", "audio": "a.wav"}, "holds audio"),
        (pair | {"prompt": "<image><image>", "image": "0.png"}, r"2 placeholder\(s\) for an image, but 1"),
        (
            pair | {"prompt": "<image>", "images": ["0.png", "1.png"]},
            r"1 placeholder\(s\) for an image, but 2",
        ),
        (pair | {"prompt": "<image> What?"}, "a placeholder for an image, but no image"),
        (pair | {"prompt": "Is <image> a cat?", "images": []}, "a placeholder for an image, but no image"),
        (asking({"type": "image"}), r"1 placeholder\(s\) for an image, but 0"),
        (pair | {"prompt": "<|image_pad|>", "image": "0.png"}, "Remove that token"),
        ([said("user", "Draw."), said("assistant", "Here:", 0)], "an answer holds an image"),
        ([said("user", 0) | {"content": [{"type": "video", "image": "0.png"}]}, ANSWER], "holds a video"),
        ({"text": "A cat.", "image": "0.png"}, "beside plain text"),
    ]
    for record, cause in cases:
        with pytest.raises(UserError, match=f"data.jsonl, line 2.*{cause}"):
            tokenize(write_records(tmp_path / "data.jsonl", [CHATS[0], record]), model, DataSettings())
    source = write_records(tmp_path / "data.jsonl", CHATS)
    with pytest.raises(
        UserError, match=r"line 1: the record holds an image, but this model has no vision tower"
    ):
        tokenize(source, save_tiny_model(tmp_path / "text"), DataSettings())
    (template := tmp_path / "text.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
        "<|im_end|>{% endfor %}"
    )
    with pytest.raises(
        UserError, match=r"line 1: .*Use a --chat-template that prints a part of the type `image`"
    ):
        tokenize(source, model, DataSettings(chat_template=str(template)))


def test_text_that_mentions_a_placeholder_stays_text(model, tmp_path):
    mention, opening = (
        {"prompt": each, "completion": "A tag."} for each in ("What is <image> in SVG?", "<image> is what?")
    )
    answer = opening | {"completion": "An <image> tag.", "image": "0.png"}
    for records in ([CHATS[0], mention], [mention | {"images": []}], [opening], [answer]):
        data = tokenize(write_records(tmp_path / "data.jsonl", records), model, DataSettings())
        text = load_tokenizer(model).decode(data.sequences(len(records) - 1)[0].ids)
        assert records[-1]["completion" if answer in records else "prompt"] in text
    for records in ([opening, CHATS[0]], [opening | {"images": []}]):
        with pytest.raises(
            UserError, match="line 1: the record has a placeholder for an image, but no image"
        ):
            tokenize(write_records(tmp_path / "data.jsonl", records), model, DataSettings())


def test_the_processor_that_the_files_name_comes_before_that_of_the_models_type(tmp_path):
    """Pixtral's model type is `llava`."""
    folder = save_vision_model(tmp_path / "model", "mistral3")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "llava"}))
    (folder / "processor_config.json").write_text('{"processor_class": "PixtralProcessor", "patch_size": 8}')
    data = tokenize(write_records(tmp_path / "data.jsonl", CHATS[:1]), folder, DataSettings())
    text = load_tokenizer(folder).decode(data.sequences(0)[0].ids)
    assert "[INST][IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]What is it?" in text


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tmp_path):
    needing = {"images": {"image_processor_type": "Llama4ImageProcessor"}}
    folder = save_vision_model(tmp_path / "model", "gemma3", changes=needing)
    with pytest.raises(UserError, match=r"needs torchvision\. Run `pip install torchvision torch==[\d.]+`"):
        tokenize(write_records(tmp_path / "data.jsonl", CHATS[:1]), folder, DataSettings())


def test_an_image_is_never_cut(model, tmp_path, capsys):
    source = write_records(tmp_path / "data.jsonl", CHATS[-1:])
    (whole,) = tokenize(source, model, DataSettings()).sequences(0)
    *earlier, last = images_in(whole)
    (cut,) = tokenize(source, model, DataSettings(seq_len=last.end - 1)).sequences(0)
    assert len(cut.ids) == last.start and list(images_in(cut)) == earlier
    show_data(source, model, DataSettings(), as_json=False)
    shown = capsys.readouterr().out
    assert (
        "4 images" in shown
        and f"And<|vision_start|><an image of {last.end - last.start} tokens><|vision_end|>" in shown
    )


def test_the_cache_and_the_split_know_records_by_their_images(model, tmp_path):
    records = [{"prompt": "What?", "completion": "A cat.", "image": f"{n}.png"} for n in range(5)]
    source, settings = write_records(tmp_path / "data.jsonl", records), DataSettings()
    sides = [each.tokenize(model, settings) for each in training_sources([source], (), 0.4, 0, settings)]
    assert [len(each) for each in sides] == [3, 2]
    before = tokenize(source, model, settings)
    os.utime(tmp_path / "0.png", (0, 0))
    assert tokenize(source, model, settings).fingerprint == before.fingerprint
    noise(9, (24, 16)).save(tmp_path / "0.png")
    after = tokenize(source, model, settings)
    assert after.fingerprint != before.fingerprint and np.array_equal(after.sequences(0), before.sequences(0))
    with pytest.raises(UserError, match=r"0\.png has changed since the data was read"):
        images_in(before.sequences(0)[0])[0].image.decode()
    pairs, kind = (
        [{"prompt": "What?", "chosen": "A cat.", "rejected": "No.", "images": ["1.png"]}],
        RecordKind.PAIRS,
    )
    chosen, rejected = tokenize(
        write_records(tmp_path / "pairs.jsonl", pairs), model, DataSettings(kind=kind)
    ).sequences(0)
    assert images_in(chosen) == images_in(rejected) != ()


def test_images_that_arrive_after_their_records_were_cached_are_read(model, tmp_path):
    source = tmp_path / "metadata.jsonl"
    source.write_text(json.dumps({"file_name": "late.png", "question": "What?", "answer": "A cat."}))
    assert not images_in(tokenize(str(source), model, DataSettings()).sequences(0)[0])
    noise(0, (24, 16)).save(tmp_path / "late.png")
    assert len(images_in(tokenize(str(source), model, DataSettings()).sequences(0)[0])) == 1


def test_only_a_few_pieces_are_made_ahead():
    started, fifth = [], threading.Event()
    ahead = Lookahead(
        lambda piece: (started.append(piece), piece == 4 and fifth.set())[0] or -piece, threads=1
    )
    ahead.expect(range(1000))
    assert ahead.take(0) == 0 and fifth.wait(60) and started == [0, 1, 2, 3, 4]
    assert ahead.take(500) == -500 and len(started) <= 10
