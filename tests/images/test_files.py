"""Images as data files hold them."""

import base64
import functools
import http.server
import json
import random
import struct
import threading
import zlib

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from harness.image_task import KEYS, encoded, noise, uri_of
from harness.jobs import write_rows
from harness.shapes import qwen35_shapes
from slimecp.cli import data
from slimecp.config import parse_config
from slimecp.data.prompts import PromptFile, load_prompts
from slimecp.errors import UsageError
from slimecp.images import decoding
from slimecp.images.format import PLACEHOLDER, Sizes

SIZES = Sizes(least_pixels=4 * 32**2)
PICTURE = noise(0)
PNG = encoded(PICTURE)


def load(path, **options):
    file = PromptFile("--prompt-data", str(path), image_sizes=SIZES, multimodal_keys={"image": "images"}, **options)
    return load_prompts(file, get_tokenizer=None)


def load_rows(folder, *rows):
    return load(write_rows(folder / "rows.jsonl", rows))


def pixels_of(folder, content):
    (folder / "image").write_bytes(content)
    (prompt,) = load_rows(folder, {"input": "<image>", "images": ["image"]})
    return prompt.images[0].decoded().pixels


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:]


def test_sizes_are_the_processors_and_it_leaves_them_alone():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    draw, sizes = random.Random(0), Sizes(most_pixels=2**20)
    for _ in range(2000):
        size = draw.randint(20, 3000), draw.randint(20, 3000)
        fitted = sizes.fitted(size)
        assert fitted == smart_resize(*size, 32, 2**16, 2**20) == smart_resize(*fitted, 32, 2**16, 2**20)
    assert sizes.fitted((1000, 2000), {"max_pixels": 2**17}) == (256, 512)
    assert sizes.fitted((1000, 2000), {"resized_height": 320, "resized_width": 300}) == (320, 288)


def test_every_way_of_storing_an_image_gives_the_one_object(tmp_path, monkeypatch):
    (tmp_path / "a b.png").write_bytes(PNG)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/c.webp").write_bytes(encoded(PICTURE, "WEBP", lossless=True))
    monkeypatch.chdir(tmp_path / "work")
    uri, bare = uri_of(PICTURE), base64.b64encode(PNG).decode()
    items = ["a b.png", "c.webp", (tmp_path / "a b.png").as_uri(), uri, bare, {"type": "image", "image": uri}]
    rows = [{"input": "<image>q", "images": each} for item in items for each in (item, [item], json.dumps([item]))]
    parts = [{"type": "image"}, {"type": "image", "image": "a b.png"}, {"type": "image_url", "image_url": {"url": uri}}]
    rows += [{"input": [{"role": "user", "content": [part, {"type": "text", "text": "q"}]}]} for part in parts]
    rows[-3]["images"] = [uri]
    column = [[{"bytes": PNG, "path": "gone.png"}], [{"bytes": None, "path": "a b.png"}]]
    table = pyarrow.table({"input": ["<image>q"] * 2, "images": column})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")

    prompts = load_rows(tmp_path, *rows) + load(tmp_path / "rows.parquet")
    images = [image.decoded() for prompt in prompts for image in prompt.images]
    assert len(images) == len(rows) + 2
    assert all(image is images[0] for image in images)
    assert np.array_equal(images[0].pixels, PICTURE)
    texts = {each.content if isinstance(each.content, str) else each.content[0]["content"] for each in prompts}
    assert texts == {PLACEHOLDER + "q"}


def test_transparency_grey_and_rotation(tmp_path):
    half_clear = PICTURE.convert("RGBA")
    half_clear.paste((9, 9, 9, 0), (0, 0, 48, 64))
    expected = np.array(PICTURE)
    expected[:, :48] = 255
    for kind, options in (("PNG", {}), ("WEBP", {"lossless": True})):
        assert np.array_equal(pixels_of(tmp_path, encoded(half_clear, kind, **options)), expected)
    assert (pixels_of(tmp_path, encoded(PIL.Image.new("P", (64, 64)), transparency=0)) == 255).all()

    grey = np.asarray(PICTURE.convert("L"))
    for stored in (grey, grey.astype(np.uint16) * 257):
        assert np.array_equal(pixels_of(tmp_path, encoded(PIL.Image.fromarray(stored))), grey[..., None].repeat(3, 2))

    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    smooth = noise(1, 3, 2).resize((96, 64), PIL.Image.Resampling.BILINEAR)
    for kind in ("PNG", "JPEG", "WEBP"):
        found = pixels_of(tmp_path, encoded(smooth.rotate(90, expand=True), kind, exif=exif, quality=95))
        assert np.abs(found.astype(int) - smooth).mean() < 3


def test_nothing_is_decoded_at_load_and_a_row_without_images_is_text(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "as_image", None)
    rows = {"input": "<image>", "images": [uri_of(PICTURE)]}, {"input": "SVG's <image>", "images": None}
    with_image, without = load_rows(tmp_path, *rows)
    assert (with_image.added_tokens, without.content, without.images) == (5, "SVG's <image>", ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"<html>", "is damaged, or is no PNG"),
        *((encoded(PICTURE, kind)[:-900], "is damaged") for kind in ("PNG", "JPEG", "WEBP")),
        (png_header(60_000, 60_000), "more than the limit of 80,000,000 pixels"),
        (encoded(PIL.Image.new("L", (900, 2))), "at most 200 times"),
    ],
    ids=["missing", "html", "png", "jpeg", "webp", "enormous", "thin"],
)
def test_a_bad_image_is_named_with_its_row(tmp_path, content, message):
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    rows = {"input": "q"}, {"input": "<image><image>", "images": [uri_of(PICTURE), "bad.png"]}
    with pytest.raises(UsageError, match=rf"rows.jsonl, row 2: image 2 \(bad.png\) .*{message}"):
        load_rows(tmp_path, *rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "q", "images": ["a.png"]}, "0 <image> tags, but 'images' .* has 1"),
        ({"input": "<image><image>", "images": ["a.png"]}, "2 <image> tags"),
        ({"input": "<image>", "pictures": ["a.png"]}, "no key 'images' .*'pictures'"),
        ({"input": "<image><|image_pad|>", "images": ["a.png"]}, "beside its images"),
        ({"input": "<image>", "images": [3]}, "must be a path"),
        ({"input": [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]}, "video is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "audio is not supported"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        load_rows(tmp_path, row)


def test_an_address_in_the_column_is_fetched_once_and_one_in_the_text_never(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.png").write_bytes(PNG)
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            (prompt,) = load_rows(tmp_path, {"input": f"<image> {url}/text.png", "images": [f"{url}/a.png"]})
            assert np.array_equal(prompt.images[0].decoded().pixels, PICTURE)
            assert asked == ["/a.png"]
            with pytest.raises(UsageError, match=r"row 1: image 1 \(.*/gone.png\) cannot be fetched: status 404"):
                load_rows(tmp_path, {"input": "<image>", "images": [f"{url}/gone.png?signature=secret"]})
        finally:
            server.shutdown()


def test_slimecp_data_needs_no_model(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"input": "<image>", "images": [uri_of(noise(0, 512, 256))]}])
    data.main(["--prompt-data", str(path), *KEYS])
    assert "Images: 1, of 128 to 128 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ('--multimodal-keys {"video":"v"}', "video is not supported"),
        ('--multimodal-keys {"audio":"a"}', "audio is not supported"),
        ('--multimodal-keys {"images":"image"}', "must name the column of images"),
        ("--rollout-external-engine-addrs 127.0.0.1:1", "older weights. Start them with SGLANG_VLM_CACHE_SIZE_MB=0"),
    ],
)
def test_refused_flags(seeing, flags, message):
    with pytest.raises(UsageError, match=message):
        seeing.open("", *flags.split())


GEO3K = """--input-key problem --label-key answer --apply-chat-template --rollout-shuffle --num-rollout 3000
    --rollout-batch-size 64 --n-samples-per-prompt 8 --rollout-max-response-len 4096 --global-batch-size 512
    --advantage-estimator grpo --kl-loss-coef 0.00 --kl-loss-type low_var_kl --kl-coef 0.00 --entropy-coef 0.00
    --eps-clip 0.2 --eps-clip-high 0.28 --optimizer adam --lr 1e-6 --lr-decay-style constant --weight-decay 0.1
    --adam-beta1 0.9 --adam-beta2 0.98 --colocate --actor-num-nodes 1 --actor-num-gpus-per-node 8
    --train-backend megatron --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 1
    --context-parallel-size 1 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 --attention-dropout 0.0
    --hidden-dropout 0.0 --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash
    --rollout-num-gpus-per-engine 8 --sglang-mem-fraction-static 0.7 --sglang-ep-size 8
    --sglang-cuda-graph-bs 1 2 4 8 --spec slime_plugins.models.qwen3_5_vl get_qwen3_5_vl_model_provider"""


@pytest.mark.parametrize(
    "flags",
    [
        "--rm-type deepscaler --rollout-temperature 0.8 --micro-batch-size 1 --eval-interval 20 "
        "--eval-prompt-data geo3k rows.parquet --n-samples-per-eval-prompt 1 --eval-max-response-len 4096 "
        "--sglang-max-running-requests 512",
        "--rm-type math --rollout-num-gpus 8 --use-dynamic-batch-size --max-tokens-per-gpu 4096 "
        "--custom-generate-function-path harness.image_task.generate --custom-config-path turns.yaml",
    ],
    ids=["one turn", "several turns"],
)
def test_the_flags_of_slimes_geo3k_launchers(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.parquet").touch()
    (tmp_path / "turns.yaml").write_text("max_turns: 3\nrollout_interaction_env_path: examples.env_geo3k\n")
    model = str(qwen35_shapes(tmp_path, "35B-A3B"))
    files = "--hf-checkpoint", model, "--load", model, "--prompt-data", "rows.parquet", "--device", "cuda"
    config = parse_config([*GEO3K.split(), *flags.split(), *KEYS, *files])
    assert config.architecture.tower
    assert all(each.multimodal_keys == {"image": "images"} for each in config.eval.datasets)
