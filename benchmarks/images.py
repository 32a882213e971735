"""Images in a live job, and in the driver's memory.

Usage: python -m benchmarks.images [learning] [memory]

`learning` trains a tiny Qwen3.5 through train.py to name an image's colour, which its tokens do not show.
`memory` loads data sets of 1,000 and 10,000 images, and decodes 1,000 of each, batch by batch, in fresh processes.
"""

import json
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet

from harness.image_task import KEYS, encoded, noise, uri_of
from harness.jobs import GAP, TRAIN, run, series, write_rows
from slimecp.data.prompt_stream import PromptStream
from slimecp.data.prompts import PromptFile, load_prompts
from slimecp.images.format import PAD, PLACEHOLDER, Sizes

COLOURS = {"r": (200, 40, 40), "g": (40, 200, 40), "b": (40, 40, 200), "y": (200, 200, 40)}
# The entropy bonus keeps every colour in play until the model tells them apart. Evaluation is greedy.
FLAGS = """--device cpu --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --label-key label --rollout-shuffle
    --rm-type f1 --rollout-skip-special-tokens --rollout-max-response-len 1 --num-rollout 36 --rollout-batch-size 16
    --n-samples-per-prompt 4 --num-steps-per-rollout 1 --lr 8e-4 --lr-decay-style linear --min-lr 4e-4 --adam-beta2 0.98
    --weight-decay 0 --entropy-coef 0.18 --eval-interval 36 --eval-prompt-data held_out held_out.jsonl
    --eval-temperature 0 --metrics-file metrics.jsonl"""


def swatch(colour: str, seed: int) -> PIL.Image.Image:
    pixels = np.random.default_rng(seed).normal(COLOURS[colour], 40, (64, 64, 3))
    return PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_model(folder: Path) -> None:
    """One that answers with any colour's letter, whatever it is shown."""
    import torch
    import transformers

    from slimecp.cli.quickstart.job import SHAPES
    from slimecp.cli.quickstart.model import byte_tokenizer, write_checkpoint
    from slimecp.cli.quickstart.warm_start import train_on

    draw, tokenizer, names = random.Random(0), byte_tokenizer(), list(COLOURS) * 4
    pictures = [swatch(name, seed) for seed, name in enumerate(names, 1000)]
    shown = transformers.Qwen2VLImageProcessor(patch_size=16)(pictures, return_tensors="pt")
    prompt = PLACEHOLDER.replace(PAD, PAD * 4) + "="

    def next_batch() -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.tensor(tokenizer([prompt + draw.choice(names) for _ in names])["input_ids"])
        return tokens, tokens.where(torch.arange(tokens.shape[1]) == tokens.shape[1] - 1, -100)

    def show(model, arguments, keywords):
        kinds = (keywords["input_ids"] == model.config.image_token_id).int()
        return arguments, {**keywords, **shown, "mm_token_type_ids": kinds}

    def prepare(model):
        with model.register_forward_pre_hook(show, with_kwargs=True):
            return train_on(model, next_batch, 14)

    write_checkpoint(folder, "qwen3_5", SHAPES, prepare=prepare)


def learning(folder: Path) -> None:
    write_model(folder / "model")
    for name, first, count in (("train", 0, 32), ("held_out", 100, 100)):
        colours = enumerate(list(COLOURS) * (count // 4), first)
        rows = [{"input": "<image>=", "label": each, "images": [uri_of(swatch(each, seed))]} for seed, each in colours]
        write_rows(folder / f"{name}.jsonl", rows)
    run(folder, *TRAIN, *FLAGS.split(), *KEYS, "--hf-checkpoint", "model", "--prompt-data", "train.jsonl")
    scores, rewards, gaps = (series(folder / "metrics.jsonl", n) for n in ("eval/held_out", "rollout/raw_reward", GAP))
    print(f"Held-out accuracy: {scores[0]:.2f} before, {scores[-1]:.2f} after. Rewards: {np.round(rewards, 2)}")
    print(f"Largest log-prob gap: {max(gaps):.1e}; after the second sync: {max(gaps[1:]):.1e}")


def write_images(path: Path, count: int, group_rows: int | None) -> None:
    """Each a JPEG of its own, of 256 x 256 pixels and 39 KB."""
    base = encoded(noise(0, 256, 256), "JPEG")
    files = (base[:2] + b"\xff\xfe\x00\x06" + row.to_bytes(4) + base[2:] for row in range(count))  # with a comment
    if path.suffix == ".parquet":
        rows = [{"input": f"<image>Question {row}", "images": [{"bytes": data}]} for row, data in enumerate(files)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, group_rows)
        return
    with path.open("w") as file:
        for row, data in enumerate(files):
            (path.parent / f"{row}.jpg").write_bytes(data)
            file.write(json.dumps({"input": f"<image>Question {row}", "images": [f"{row}.jpg"]}) + "\n")


def resident_mib(path: Path) -> tuple[float, float]:
    """At the end, and at its peak."""
    file = PromptFile("--prompt-data", str(path), image_sizes=Sizes(), multimodal_keys={"image": "images"})
    stream = PromptStream(load_prompts(file, get_tokenizer=lambda: None), shuffle_seed=0)
    for _ in range(1000 // 25):
        batch = [sample for _ in range(25) for sample in stream.next_group(8)]
        assert all(sample.multimodal_inputs["images"][0].original() for sample in batch)
    status = Path("/proc/self/status").read_text()
    now, peak = (int(status.split(name)[1].split()[0]) / 2**10 for name in ("VmRSS:", "VmHWM:"))
    return now, peak


def memory(folder: Path) -> None:
    print("| Images as | With 1,000 (peak) | With 10,000 (peak) | Ratio |\n|---|---|---|---|")
    for kind, name, group_rows in (
        ("Paths", "rows.jsonl", None),
        ("Parquet in groups of 100 rows, as Hugging Face writes it", "rows.parquet", 100),
        ("Parquet in one group", "rows.parquet", None),
    ):
        found = []
        for count in (1000, 10_000):
            write_images(folder / name, count, group_rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found.append(process.submit(resident_mib, folder / name).result())
        cells = " | ".join(f"{now:.0f} ({peak:.0f}) MiB" for now, peak in found)
        print(f"| {kind} | {cells} | {found[1][0] / found[0][0]:.2f} |", flush=True)


def main() -> None:
    for part in (learning, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
