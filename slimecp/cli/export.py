"""`slimecp export`: turns a checkpoint into a Hugging Face folder, without a GPU or a running job."""

import argparse
import logging
from pathlib import Path

from slimecp.blocks.model_table import weight_table
from slimecp.blocks.mtp import with_mtp
from slimecp.config.architecture import read_architecture
from slimecp.config.hub import ALL_FILES, local_folder
from slimecp.config.rope_override import Override
from slimecp.errors import UsageError
from slimecp.weights.checkpoint_folder import MASTERS, read_manifest
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.draft import holds_draft
from slimecp.weights.start import Format, WeightSource, find_source
from slimecp.weights.tower import holds_tower

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    source = _source(args.checkpoint, args.step)
    check_output(args.output, args.force)
    origin = _origin(source, args.hf_checkpoint)
    manifest = read_manifest(source.folder) if source.format is Format.OURS else None
    shape = read_architecture(origin, Override(manifest.rope, {}) if manifest and manifest.rope else None)
    if shape.mtp_layer and holds_draft(source, shape):
        shape = with_mtp(shape)
    if manifest.adapters.get("with_tower") if manifest and manifest.adapters else holds_tower(source):
        shape = shape.with_tower()
    if args.fp8 and shape.engine_problem:
        raise UsageError(f"--fp8 is for models that engines serve: {shape.engine_problem}")
    if args.fp32 and _has_only_rounded_weights(source.folder):
        logger.warning("%s has no float32 master weights that can be read, so its own are widened", source.folder)

    from slimecp.lora.export import export_adapters  # these import torch, which takes seconds
    from slimecp.weights.fp8 import Fp8Format, stored_format
    from slimecp.weights.offline_export import export_checkpoint

    fp8 = (stored_format(origin) or Fp8Format()) if args.fp8 else None
    if manifest and manifest.adapters:
        export_adapters(source, manifest.adapters, shape, origin, args.output, fp8)
    else:
        export_checkpoint(source, shape, weight_table(shape), origin, args.output, args.fp32, fp8)
    print(f"Exported {source.folder} to {args.output}")
    return 0


def _has_only_rounded_weights(folder: Path) -> bool:
    tensors = read_metadata(folder)
    has_masters = any(key.startswith(MASTERS) for key in tensors)
    return not has_masters and any(tensor.dtype != "float32" for tensor in tensors.values())


def check_output(folder: Path, force: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; give a folder to export into")
    if not force and any(path.name != ".partial" for path in folder.glob("*")):
        raise UsageError(f"{folder} is not empty; add --force to replace the model in it")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "slimecp export", description="Turn a checkpoint into a Hugging Face folder.", allow_abbrev=False
    )
    parser.add_argument("checkpoint", type=Path, help="a --save folder of slimecp or slime, or one checkpoint in it")
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument(
        "--hf-checkpoint",
        help="the model that training started from: it gives the config, tokenizer, dtypes, and untrained "
        "tensors (default: the one the job used; required for slime's checkpoints)",
    )
    parser.add_argument("--step", type=int, metavar="ROLLOUT_ID", help="which checkpoint (default: the latest)")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--fp32", action="store_true", help="write the float32 master weights, without rounding")
    precision.add_argument("--fp8", action="store_true", help="write block FP8, in the form of released checkpoints")
    parser.add_argument("--force", action="store_true", help="replace a model that is already in the output folder")
    return parser


def _source(folder: Path, step: int | None) -> WeightSource:
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    source = find_source(folder, step)
    if source is None:
        raise UsageError(f"{folder} holds no checkpoint")
    if source.format is Format.HUGGING_FACE:
        raise UsageError(f"{folder} is already a Hugging Face folder")
    return source


def _origin(source: WeightSource, given: str | None) -> Path:
    if given is not None:
        return local_folder(given, "--hf-checkpoint", ALL_FILES)
    if source.format is Format.SLIME:
        raise UsageError(f"{source.folder} is a slime checkpoint; add --hf-checkpoint, the model it was made from")
    recorded = Path(read_manifest(source.folder).hf_checkpoint)
    if not recorded.is_dir():
        raise UsageError(f"the job started from {recorded}, which is not here; give that model as --hf-checkpoint")
    return recorded
