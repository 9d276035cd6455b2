"""Rows with images, from the data file to the tokens and the tensors that a model reads."""

import base64
import io
import json
import logging
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from shardline.config.schema import DataConfig
from shardline.data.image_file_set import ImageFileWriter
from shardline.data.image_rows import with_image_tags
from shardline.data.image_setup import open_image_store
from shardline.data.image_store import ImageStore
from shardline.data.prompts import load_prompts
from shardline.data.sources import ReadOptions, Table
from shardline.errors import UserError
from shardline.rendering import pictures
from shardline.rendering.image_lengths import LengthMeter
from shardline.rendering.image_tags import readable, tag_for
from shardline.rendering.pictures import ImageInfo, decode_image, inspect_image
from shardline.rendering.tokenizer import load_tokenizer
from support.tiny_vision import VISION_FAMILIES, random_picture

ONE_RANK = SimpleNamespace(rank=0, size=1, all_gather_object=lambda item: [item])
CAT = random_picture(1, 40, 24)
DOG = random_picture(2, 16, 48)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def user(*parts):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": parts}]


def load(model, source, **settings):
    config = DataConfig(**settings)
    tokenizer = load_tokenizer(model)
    store = open_image_store(model, config, tokenizer)
    given = {} if isinstance(source, str) else {"<data>": source}
    prompts = load_prompts(list(given) or [source], config, tokenizer, ONE_RANK, ReadOptions(given), store)
    return prompts, store


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_tokens_and_pixels_are_those_of_the_models_own_processor(tiny_vision, family):
    model = tiny_vision(family)
    rows = [{"prompt": "a\n<image>b<image>", "images": [CAT, DOG]}, {"prompt": "no image"}]
    prompts, store = load(model, rows)
    prompt = prompts.prompt(0, 0)

    processor = AutoProcessor.from_pretrained(model)
    processor.tokenizer = load_tokenizer(model)
    text = processor.apply_chat_template(
        user("a\n", {"type": "image"}, "b", {"type": "image"}), add_generation_prompt=True
    )
    expected = processor(text=[text], images=[[CAT, DOG]], add_special_tokens=False, return_tensors="pt")
    assert prompt.ids.tolist() == expected["input_ids"][0].tolist()
    assert (prompt.text, prompt.content) == (text, rows[0]["prompt"])
    assert prompts.prompt(1, 1).images == ()
    assert store.num_processed == 0

    is_placeholder = prompt.ids == store.processor.placeholder_id
    assert sum(image.num_placeholders for image in prompt.images) == is_placeholder.sum()
    for image, picture in zip(prompt.images, (CAT, DOG), strict=True):
        assert is_placeholder[image.start] and is_placeholder[image.end - 1]
        assert is_placeholder[image.start : image.end].sum() == image.num_placeholders
        alone = processor(text=[store.processor.marker], images=[[picture]], return_tensors="pt")
        for _ in range(2):
            assert torch.equal(store.tensors(image.digest)["pixel_values"], alone["pixel_values"])
        assert all(torch.equal(torch.tensor(value), alone[name]) for name, value in image.values)
    assert store.num_processed == 2


def test_every_way_to_write_a_row_gives_the_same_prompt(tiny_vision, tmp_path):
    import datasets

    data = saved(CAT)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/cat 1.png").write_bytes(data)
    path = "pictures/cat 1.png"
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    message = [{"role": "user", "content": "<image>Who?"}]
    json_rows = [
        {"prompt": message, "images": [path], "extra_info": {}},
        {"prompt": message, "Images": path.replace("/", "\\")},
        {"prompt": message, "images": [{"image": f"file://{tmp_path / path}"}]},
        {"prompt": "Who?", "images": [url]},
        {"prompt": user("Who?"), "image": {"path": path, "bytes": None}},
        {"prompt": user({"type": "image"}, "Who?"), "images": [path]},
        {"prompt": user({"type": "image", "image": path}, "Who?"), "images": None},
        {"prompt": user({"type": "image_url", "image_url": {"url": url}}, "Who?")},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, json_rows)))
    (tmp_path / "a.csv").write_text(f"prompt,images\nWho?,{path}\n<image>Who?,\"['{path}']\"\n")
    padded = {"prompt": user({"type": "image"}, "Who?"), "images": [{"bytes": data, "path": "gone.png"}]}
    pq.write_table(pa.Table.from_pylist([padded]), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_dict({"prompt": ["Who?"], "image": [data]})
    dataset = dataset.cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "a.saved")

    model = tiny_vision("qwen3_vl")
    sources = [str(file) for file in tmp_path.glob("a.*")] + [dataset, [{"prompt": "Who?", "image": CAT}]]
    seen = []
    for source in sources:
        prompts, store = load(model, source)
        for index in range(len(prompts)):
            prompt = prompts.prompt(index, 0)
            [image] = prompt.images
            seen.append((prompt.ids.tobytes(), store.picture(image.digest).tobytes()))
    assert len(seen) == 14 and set(seen) == {(seen[0][0], CAT.tobytes())}


def test_files_read_as_they_look():
    red_on_white = Image.new("RGB", (8, 4), "white")
    red_on_white.paste("red", (0, 0, 4, 4))
    transparent = Image.new("RGBA", (8, 4), (0, 0, 0, 0))
    transparent.paste("red", (0, 0, 4, 4))
    palette = Image.new("P", (8, 4), 0)
    palette.putpalette([0, 0, 0, 255, 0, 0])
    palette.paste(1, (0, 0, 4, 4))
    exif = Image.Exif()
    exif[pictures.EXIF_ORIENTATION] = 6  # Viewers turn this clockwise.
    sideways = red_on_white.transpose(Image.Transpose.ROTATE_90)
    files = [
        saved(transparent),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
        saved(red_on_white.convert("CMYK"), "JPEG", quality=100),
        saved(sideways, "JPEG", exif=exif, quality=100, subsampling=0),
        saved(sideways, "JPEG", exif=exif, quality=100, subsampling=0) + b"a camera's trailer",
        saved(sideways, exif=exif),
        saved(sideways, "TIFF", exif=exif),
        saved(sideways, "WEBP", exif=exif, lossless=True),
    ]
    for data in files:
        info = inspect_image(data)
        assert (info.width, info.height) == (8, 4)
        assert np.abs(np.asarray(decode_image(data), int) - np.asarray(red_on_white)).max() <= 4
    for grey in (Image.new("L", (2, 2), 128), Image.fromarray(np.full((2, 2), 128 * 257, np.uint16))):
        assert decode_image(saved(grey)).getpixel((0, 0)) == (128, 128, 128)


def test_a_bad_row_is_named(tiny_vision, tmp_path):
    (tmp_path / "cat.png").write_bytes(saved(CAT))
    (tmp_path / "cut.png").write_bytes(saved(CAT)[:-40])
    (tmp_path / "cut.jpg").write_bytes(saved(CAT, "JPEG")[:-40])
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    (tmp_path / "huge.png").write_bytes(saved(Image.new("1", (9000, 9000))))
    (tmp_path / "thin.png").write_bytes(saved(Image.new("RGB", (900, 1))))
    cases = [
        ({"images": ["gone.png"]}, "there is no image .*gone.png"),
        ({"images": ["cut.png"]}, "cut.png: the image is damaged"),
        ({"images": ["cut.jpg"]}, "cut.jpg: the image is damaged"),
        ({"images": ["page.png"]}, "damaged, or is none of PNG"),
        ({"images": ["huge.png"]}, "9,000 x 9,000 pixels"),
        ({"images": ["thin.png"]}, "processor refuses an image of 900 x 1"),
        ({"images": ["."]}, "is not a file"),
        ({"images": [7]}, "must be a path, bytes or a PIL image"),
        ({"images": ["https://images.invalid/cat.png"]}, "is a URL, and none is fetched"),
        ({"images": ["data:image/png;base64,???"]}, "not valid base64"),
        ({"images": [{"image": "cat.png", "max_pixels": 9}]}, "data.image_args"),
        ({"images": ["cat.png", "cat.png"]}, "1 place for an image .* 2 images"),
        ({"images": ["cat.png"], "prompt": "<image><image>"}, "2 places for an image .* 1 image"),
        ({"images": []}, "has <image>, but no image"),
        ({"prompt": user({"type": "image"})}, "1 place for an image .* 0 images"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "holds video"),
        ({"images": ["cat.png"], "videos": ["a.mp4"]}, "holds video"),
    ]
    model = tiny_vision("qwen3_vl")
    tokenizer = load_tokenizer(model)
    store = open_image_store(model, DataConfig(), tokenizer)
    for change, message in cases:
        rows = [{"prompt": "<image>a", "images": ["cat.png"]}, {"prompt": "<image>b"} | change]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
            load_prompts([str(tmp_path / "a.jsonl")], DataConfig(), tokenizer, ONE_RANK, store=store)
    with pytest.raises(UserError, match="row 0: the prompt ends with an image"):
        load(tiny_vision("llava"), [{"prompt": "a<image>", "image": CAT}], template="none")


def test_text_rows_between_rows_with_images_keep_their_form_and_their_order(tmp_path):
    texts = ["a line", [{"role": "user", "content": "a list"}], {"prompt": "b", "images": []}]
    rows = [row for text in texts * 20 for row in ({"prompt": "a", "image": CAT}, text)]
    with open(tmp_path / "images", "wb") as file:
        table = Table("<data>", "<data>, row", enumerate(rows), padded=False)
        tagged = list(with_image_tags(table, ["prompt"], DataConfig(), ImageFileWriter(file, True)).rows)
    assert tagged[1::2] == list(enumerate(rows))[1::2]
    assert [(number, readable(row["prompt"])) for number, row in tagged[::2]] == [
        (number, "<image>a") for number in range(0, 120, 2)
    ]


def test_a_nested_image_key_is_read_beside_the_default_columns(tmp_path):
    row = {"prompt": "a", "media": {"photo": CAT}}
    rows = [row, row | {"image": "python:3.12"}, row | {"images": []}, {"prompt": "a", "media.photo": CAT}]
    config = DataConfig(image_key="media.photo")
    with open(tmp_path / "images", "wb") as file:
        table = Table("<data>", "<data>, row", enumerate(rows), padded=False)
        tagged = list(with_image_tags(table, ["prompt"], config, ImageFileWriter(file, True)).rows)
    assert [readable(row["prompt"]) for _, row in tagged] == ["<image>a"] * len(rows)


def test_the_quick_count_of_tokens_decides_as_the_exact_one_does(tiny_vision):
    random = np.random.default_rng(0)
    for family in ("qwen3_vl", "smolvlm"):
        prompts, store = load(tiny_vision(family), [{"prompt": "a"}])
        encoder = prompts.encoder
        for width, height, limit in random.integers(8, 200, (30, 3)).tolist():
            text = encoder.render("a" + tag_for(ImageInfo("0" * 32, width, height)))
            assert (LengthMeter(encoder, limit).length(text) > limit) == (
                len(encoder.encode([text])[0]) > limit
            )
    prompts, store = load(tiny_vision("qwen3_vl"), [{"prompt": "a", "image": CAT}])
    sizes = store.processor.expansion.cache_info().currsize
    LengthMeter(prompts.encoder, 9999).length(tag_for(ImageInfo("0" * 32, 123, 45)))
    assert store.processor.expansion.cache_info().currsize == sizes


def test_the_fingerprint_covers_the_images_and_an_edit_during_the_run_is_noticed(tiny_vision, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Who?", "photo": "pet.png"}')
    (tmp_path / "pet.png").write_bytes(saved(CAT))
    before, store = load(tiny_vision("llava"), str(tmp_path / "a.jsonl"), image_key="photo")
    (tmp_path / "pet.png").write_bytes(saved(random_picture(3, *CAT.size)))
    after, _ = load(tiny_vision("llava"), str(tmp_path / "a.jsonl"), image_key="photo")
    assert before.fingerprint != after.fingerprint and before.checksums != after.checksums
    with pytest.raises(UserError, match=r"line 1: .*pet\.png has changed"):
        store.tensors(before.prompt(0, 0).images[0].digest)
    with pytest.raises(UserError, match="no column 'foto'"):
        load(tiny_vision("llava"), str(tmp_path / "a.jsonl"), image_key="foto")


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_text_that_spells_a_placeholder_stays_text(tiny_vision, family, caplog):
    model = tiny_vision(family)
    _, store = load(model, [{"prompt": "a"}])
    tokenizer = store.processor.processor.tokenizer
    tokens = {store.processor.marker, *tokenizer.convert_ids_to_tokens(list(store.processor.banned_ids))}
    text = " ".join(sorted(tokens - {"<image>"}))
    lookalike = f"@@image-{'a' * 32}-9x9@@"
    rows = [{"prompt": f"SVG has <image> {text} {lookalike}"}, {"prompt": f"x {text}", "image": CAT}]
    with caplog.at_level(logging.WARNING):
        prompts, store = load(model, rows)
    assert "<image> but no image (first: <data>, row 0)" in caplog.text
    for index in range(2):
        prompt = prompts.prompt(index, 0)
        assert len(prompt.images) == index and text in prompt.text and text in tokenizer.decode(prompt.ids)
        num_placeholders = sum(image.num_placeholders for image in prompt.images)
        assert np.isin(prompt.ids, store.processor.banned_ids).sum() == num_placeholders


def test_the_length_limit_counts_an_images_tokens_and_never_cuts_them(tiny_vision):
    model = tiny_vision("qwen3_vl")
    rows = [
        {"prompt": "a", "image": random_picture(0, 8, 8)},
        {"prompt": "a", "image": random_picture(0, 64, 64)},
        {"prompt": "a" * 200},
    ]
    prompts, _ = load(model, rows)
    small, large, _ = [len(prompts.prompt(index, 0).ids) for index in range(3)]
    assert small < large
    for overlong, rows_left in {"drop": [0], "cut_left": [0, 2]}.items():
        prompts, _ = load(model, rows, max_prompt_tokens=large - 1, overlong=overlong)
        assert [prompts.prompt(index, 0).row for index in range(len(prompts))] == rows_left

    prompts, store = load(model, rows, image_args={"max_pixels": 256})
    [image] = prompts.prompt(1, 0).images
    assert image.num_placeholders == 256 // store.processor.processor.image_processor.patch_size**2 // 4
    assert store.tensors(image.digest)["image_grid_thw"].prod() == 4 * image.num_placeholders
    with pytest.raises(UserError, match=r"'max_pixel'.*max_pixels"):
        load(model, rows, image_args={"max_pixel": 256})


def test_the_store_bounds_its_cache_and_forgets_what_nothing_needs(tiny_vision):
    _, store = load(tiny_vision("llava"), [{"prompt": "a"}])
    store = ImageStore(store.processor, cache_bytes=1)
    cat = store.add(CAT).digest
    dog = store.add(DOG).digest
    for digest in (cat, cat, dog, cat):
        store.tensors(digest)
    assert store.num_processed == 3

    owner = ImageStore(store.processor)  # Any object will do.
    store.retain(owner, [cat])
    store.release()
    assert cat in store and dog not in store
    del owner
    assert cat not in store
