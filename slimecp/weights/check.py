"""Proves, from headers alone and without torch, that a source holds exactly the model's tensors."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from slimecp.blocks.lora import A_SUFFIX
from slimecp.blocks.model_table import draft_table, policy_table
from slimecp.blocks.table import Entry, HfTensor, matrix_shape, table_tensors
from slimecp.config import Architecture, Config
from slimecp.config.freezing import frozen_parameters
from slimecp.config.tower import PixelScale
from slimecp.errors import UsageError
from slimecp.weights.checkpoint_folder import MASTERS, OPTIMIZER, WEIGHTS
from slimecp.weights.dcp_folder import Tile, check_files, read_metadata
from slimecp.weights.draft import draft_source, holds_draft
from slimecp.weights.hf_folder import locate_tensors, refuse_mismatches
from slimecp.weights.slime_folder import locate_slime_tensors
from slimecp.weights.start import Format, StartPoint, WeightSource
from slimecp.weights.tower import by_source, holds_tower

logger = logging.getLogger(__name__)


def check_start(config: Config, start: StartPoint) -> None:
    """Everything that the trainers will read, but for adapters: see `lora.check`."""
    _check_tower(config, start)
    for source in {start.base or start.actor, start.reference or start.base or start.actor}:
        check_model(config, source, policy_table(config.architecture))
    check_optimizer_state(config, start)
    _check_draft(config, start)


def check_model(config: Config, source: WeightSource, table: Sequence[Entry]) -> None:
    for place, entries in by_source(source, config.architecture, table, config.model_dir):
        check_source(place, config.architecture, entries)
        if place != source:
            logger.info("%s has no vision tower, so it gets that of %s", source.folder, place.folder)


def _check_tower(config: Config, start: StartPoint) -> None:
    """--hf-checkpoint must have it too, since exports take their layout from there."""
    shape, origin = config.architecture, WeightSource(Format.HUGGING_FACE, config.model_dir)
    if shape.tower:
        if not holds_tower(origin):
            raise UsageError(f"the job has images, but --hf-checkpoint {origin.folder} has no tensors model.visual.*")
        check_source(origin, shape, shape.tower.entries())
        PixelScale.of(origin.folder)
    elif start.resumed and holds_tower(start.actor):
        logger.warning(
            "%s has a vision tower of its own. Without --multimodal-keys, this job's engines and exports get that of "
            "--hf-checkpoint, and its checkpoints have none",
            start.actor.folder,
        )


def _check_draft(config: Config, start: StartPoint) -> None:
    """--hf-checkpoint must have it too, since exports take their layout from there."""
    shape, origin = config.architecture, WeightSource(Format.HUGGING_FACE, config.model_dir)
    if not shape.trains_draft:
        if start.resumed and holds_draft(start.actor, shape):
            logger.warning(
                "%s has an MTP head of its own. Without --mtp-num-layers 1, this job's engines and exports get that "
                "of --hf-checkpoint, and its checkpoints have none",
                start.actor.folder,
            )
        return
    if not holds_draft(origin, shape):
        raise UsageError(
            f"--mtp-num-layers: {origin.folder} has no MTP head (no tensor named mtp.*). transformers drops the head "
            "when it saves a model; give the released one as --hf-checkpoint, and your weights as --ref-load"
        )
    source = draft_source(start, shape, origin.folder)
    for each in {origin, source}:
        check_source(each, shape, draft_table(shape))
    if source != start.actor:
        logger.info("The MTP head starts from %s, as none can be read from %s", source.folder, start.actor.folder)


def check_source(source: WeightSource, shape: Architecture, table: Sequence[Entry]) -> None:
    """Raises UsageError, naming each tensor or file that is missing, unknown, misshapen or quantised."""
    if source.format is Format.HUGGING_FACE:
        locate_tensors(source.folder, shape, table_tensors(table))
    else:
        locate_tiles(source, shape, table)


def check_optimizer_state(config: Config, start: StartPoint) -> None:
    """A run may go on with more parameters frozen, but has no moments for one that it frees."""
    if start.resumed is None or start.resumed.adam_steps is None or config.checkpoint.no_load_optim:
        return
    stored, frozen = read_metadata(start.actor.folder), frozen_parameters(config)
    for entry in policy_table(config.architecture):
        name = entry.parts[0][0].tensor.name
        if (entry.layer, entry.parameter) not in frozen and f"{OPTIMIZER}exp_avg/{name}" not in stored:
            was, remedy = ("frozen", "freeze it again") if WEIGHTS + name in stored else ("not trained", "freeze it")
            raise UsageError(
                f"{name} was {was} when {start.actor.folder} was saved, so it has no optimizer state there; "
                f"{remedy}, or add --no-load-optim"
            )


def locate_tiles(
    source: WeightSource, shape: Architecture, table: Sequence[Entry], masters: bool = False
) -> dict[str, list[Tile]]:
    """Where each Hugging Face tensor lies in a distributed checkpoint, ours or slime's.

    With `masters`, the optimizer's float32 copy stands in for each tensor that has one there.
    """
    wanted = table_tensors(table)
    if source.format is Format.SLIME:
        found = locate_slime_tensors(source.folder, shape, wanted)
    else:
        found = _locate_own_tensors(source.folder, shape, wanted, masters)
    check_files(source.folder, itertools.chain.from_iterable(found.values()))
    return found


def _locate_own_tensors(
    folder: Path, shape: Architecture, wanted: Mapping[str, HfTensor], masters: bool
) -> dict[str, list[Tile]]:
    tensors = read_metadata(folder).items()
    stored = {key.removeprefix(WEIGHTS): tensor for key, tensor in tensors if key.startswith(WEIGHTS)}
    if masters:
        stored |= {key.removeprefix(MASTERS): tensor for key, tensor in tensors if key.startswith(MASTERS)}
    stored = shape.in_same_parts(stored, wanted)
    if any(name.endswith(A_SUFFIX) for name in stored) and not any(name.endswith(A_SUFFIX) for name in wanted):
        raise UsageError(
            f"{folder} holds only LoRA adapters. Resume it with --load and its --lora-rank and --target-modules, or "
            "merge it into a model with `slimecp export`"
        )
    problems = [
        f"{name} {problem}"
        for name, tensor in wanted.items()
        if (problem := stored[name].mismatch(matrix_shape(tensor.shape)) if name in stored else "is missing")
    ]
    refuse_mismatches(folder, problems, unknown=[name for name in stored if name not in wanted])
    return {name: list(tensor.tiles(tensor.shape[0])) for name, tensor in stored.items()}
