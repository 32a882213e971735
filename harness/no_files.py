"""Lets a `Trainer` start from a model's `config.json` alone."""

from collections.abc import Callable
from unittest import mock

from slimecp.config import Config
from slimecp.config.tower import PixelScale
from slimecp.lora import start as lora_start
from slimecp.trainer import assembly, trainer
from slimecp.weights.start import Format, StartPoint, WeightSource


def start_without_files(config: Config, load_weights: Callable[..., None]) -> None:
    """It is not undone: use a process of its own."""
    source = WeightSource(Format.HUGGING_FACE, config.model_dir)
    if config.lora.lora_rank:
        start = StartPoint(source, None, None, 0, base=source)
    else:
        start = StartPoint(source, source if config.algorithm.needs_reference else None, None, 0)
    mock.patch.object(trainer, "find_start", lambda _: start).start()
    mock.patch.object(assembly, "load_weights", load_weights).start()
    mock.patch.object(assembly, "draft_source", lambda *_: source).start()
    mock.patch.object(assembly, "by_source", lambda source, _, table, __: [(source, table)]).start()
    mock.patch.object(PixelScale, "of", lambda _: PixelScale((127.5,) * 3, (127.5,) * 3)).start()
    mock.patch.object(lora_start, "base_fingerprint", lambda *_: "").start()
