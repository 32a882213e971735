"""Where the weights of a teacher that the trainer runs come from, and whether they fit the student's modules."""

from dataclasses import fields
from pathlib import Path

from slimecp.config import Config
from slimecp.config.architecture import read_architecture
from slimecp.errors import UsageError
from slimecp.weights.checkpoint_folder import read_manifest
from slimecp.weights.start import Format, WeightSource, find_source

_FREE_TO_DIFFER = ("model_type", "max_positions", "vision")  # none changes what the text model computes


def find_teacher(config: Config) -> WeightSource | None:
    options = config.distillation
    if options.teacher_dir is None:
        return None
    source = find_source(options.teacher_dir, options.opd_teacher_ckpt_step)
    if source is None:
        raise UsageError(
            f"--opd-teacher-load {options.opd_teacher_load} holds neither a Hugging Face model nor a checkpoint"
        )
    return source


def model_folder(source: WeightSource) -> Path | None:
    """The Hugging Face folder that describes these weights, if one is known and still there."""
    folder = Path(read_manifest(source.folder).hf_checkpoint) if source.format is Format.OURS else source.folder
    return folder if (folder / "config.json").exists() else None


def check_same_architecture(teacher: Path, student: Path, with_images: bool = False) -> None:
    """Equal tensor shapes are not enough: the teacher would run with the student's rotary base and norms."""
    theirs, ours = read_architecture(teacher), read_architecture(student)
    names = [item.name for item in fields(ours) if item.name not in _FREE_TO_DIFFER]
    names += ["vision"] * with_images
    if differing := [name.replace("stack", "layers") for name in names if getattr(theirs, name) != getattr(ours, name)]:
        raise UsageError(
            f"--opd-teacher-load: the teacher in {teacher} differs from the student in {', '.join(differing)}. "
            "The trainer runs it in the student's modules; serve any other model with --opd-type sglang"
        )
