"""Where a job's weights come from and at which rollout it starts, decided from the flags and what is on disk."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.weights.checkpoint_folder import (
    MANIFEST_FILE,
    WEIGHTS,
    Manifest,
    iteration_folder,
    latest_folder,
    read_manifest,
    run_folder,
    saved_ids,
)
from slimecp.weights.dcp_folder import METADATA_FILE, read_metadata


class Format(Enum):
    HUGGING_FACE = "Hugging Face"
    OURS = "slimecp"
    SLIME = "slime torch_dist"


@dataclass(frozen=True)
class WeightSource:
    format: Format
    folder: Path


@dataclass(frozen=True)
class StartPoint:
    actor: WeightSource
    reference: WeightSource | None  # None when the job keeps no reference model
    resumed: Manifest | None
    first_rollout_id: int
    base: WeightSource | None = None  # under LoRA, the frozen model. `actor` is then that, or a checkpoint of adapters

    @property
    def continues(self) -> Manifest | None:
        """The checkpoint whose run goes on. A job sent back to rollout 0 is a new stage, with data of its own."""
        return self.resumed if self.first_rollout_id else None

    @property
    def data_rollout_id(self) -> int:
        """The rollout after which the data goes on, or -1 from its first row."""
        if not self.continues:
            return -1
        before_first = self.first_rollout_id - 1
        return before_first if before_first in saved_ids(run_folder(self.actor.folder)) else self.continues.rollout_id

    @property
    def weight_version(self) -> int:
        """The version before the job's first."""
        if not self.continues:
            return 0
        stored = self.continues.weight_version
        return self.continues.rollout_id + 1 if stored is None else stored

    @property
    def notices(self) -> list[str]:
        if self.resumed and not self.continues:
            return [f"Starting a new stage from {self.actor.folder}, at rollout 0 and the data's first row"]
        if self.resumed:
            return [f"Resuming from {self.actor.folder} at rollout {self.first_rollout_id}"]
        notices = [f"Starting at rollout {self.first_rollout_id} from the weights in {self.actor.folder}"]
        if self.actor.format is Format.SLIME:
            notices.append("It is a slime checkpoint: its optimizer state and data position are not taken")
        return notices


def find_start(config: Config) -> StartPoint:
    options = config.checkpoint
    base = WeightSource(Format.HUGGING_FACE, config.model_dir)
    if options.ref_dir is not None:
        reference = find_source(options.ref_dir, options.ref_ckpt_step)
        if reference is None:
            raise UsageError(f"--ref-load {options.ref_load} holds neither a Hugging Face model nor a checkpoint")
        base = reference
    load = options.save if options.after_restart else options.load
    loaded = find_source(Path(load)) if load else None
    if config.only_evaluates and load and not loaded and load != options.save:
        raise UsageError(f"--load {load} holds no weights to evaluate")
    resumed = read_manifest(loaded.folder) if loaded and loaded.format is Format.OURS else None
    if config.lora.lora_rank and loaded and not (resumed and resumed.adapters):
        if loaded.folder.resolve() != base.folder.resolve():
            raise UsageError(
                f"--load {load} holds a whole model, and with --lora-rank it takes only a checkpoint of adapters. "
                "To adapt that model, give it as --ref-load, and --save elsewhere"
            )
        loaded = resumed = None
    if resumed and resumed.adam_steps is None and not (options.no_load_optim or options.after_restart):
        raise UsageError(f"--load {options.load} was saved without optimizer state; add --no-load-optim to resume")
    first = resumed.rollout_id + 1 if resumed else 0
    if config.checkpoint_folder and (existing := latest_folder(config.checkpoint_folder)):
        if loaded is None or existing.parent.resolve() not in _parents(loaded.folder):
            raise UsageError(
                f"--save {options.save} already holds the checkpoint {existing.name}; "
                f"resume it with --load {options.save}, or save elsewhere"
            )
        if resumed is None and existing.name != "release":  # go on counting, so slime's checkpoints stay as they are
            first = int(existing.name.removeprefix("iter_")) + 1
    if options.start_rollout_id is not None and not options.after_restart:
        first = options.start_rollout_id
    if config.lora.lora_rank:
        return StartPoint(loaded or base, None, resumed, first, base)
    return StartPoint(loaded or base, base if config.algorithm.needs_reference else None, resumed, first)


def _parents(checkpoint: Path) -> tuple[Path, Path]:
    return checkpoint.parent.resolve(), checkpoint.resolve().parent


def find_source(folder: Path, step: int | None = None) -> WeightSource | None:
    """`folder` is a Hugging Face model, a folder of checkpoints, or one checkpoint. None if it holds no weights."""
    checkpoint = latest_folder(folder) if step is None else iteration_folder(folder, step)
    if checkpoint is None and (folder / "config.json").exists():
        return WeightSource(Format.HUGGING_FACE, folder)
    candidate = checkpoint or folder
    if not candidate.is_dir() and step is not None:
        raise UsageError(f"{folder} holds no checkpoint {candidate.name}")
    if any(candidate.glob("mp_rank_*")):
        raise UsageError(f"{candidate} is in Megatron's `torch` format; only `torch_dist` checkpoints can be read")
    if _is_slimes(candidate):
        return WeightSource(Format.SLIME, candidate)
    if checkpoint is not None or (candidate / MANIFEST_FILE).exists() or any(candidate.glob("*.distcp")):
        read_manifest(candidate)
        return WeightSource(Format.OURS, candidate)
    return None


def _is_slimes(folder: Path) -> bool:
    """Newer Megatron writes no `common.pt`, and one of ours may have lost its manifest; then the keys tell."""
    if (folder / MANIFEST_FILE).exists():
        return False
    if (folder / "common.pt").exists():
        return True
    return (folder / METADATA_FILE).exists() and not any(key.startswith(WEIGHTS) for key in read_metadata(folder))
