"""The folder given to --save: which checkpoints it holds, whether they are whole, and how one is committed.

A checkpoint is written as `iter_N.partial` and renamed once complete, so a folder named `iter_N` is never half written.
"""

import json
import re
import shutil
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from slimecp.errors import UsageError
from slimecp.system.durable import write_durably

FORMAT_VERSION = 3
LATEST_FILE = "latest_checkpointed_iteration.txt"
MANIFEST_FILE = "slimecp.json"
BEST_FILE = "best.json"  # in a checkpoint that is kept for its score
# What is stored for each Hugging Face tensor, as the prefix of its key.
WEIGHTS, REFERENCE, OPTIMIZER = "model/", "reference/", "optimizer/"
MASTERS = f"{OPTIMIZER}master/"

# The next checkpoint replaces a `safety` one. A `rescue` is of weights that may have diverged, so it replaces none.
type Kind = Literal["regular", "safety", "rescue"]


@dataclass(frozen=True)
class Manifest:
    rollout_id: int
    schedule_steps: int
    adam_steps: int | None  # None when the optimizer's state was left out
    has_reference: bool
    hf_checkpoint: str
    file_sizes: dict[str, int] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    weight_version: int | None = None  # the engines' when the rollout was trained; version 1 did not store it
    file_crcs: dict[str, int] = field(default_factory=dict)  # without the tensor files, whose chunks carry their own
    pair_id: str | None = None  # shared by an actor and the critic that was saved with it
    adapters: dict[str, Any] | None = None  # under LoRA, which saves only them; see `adapter_record`
    # Since version 3:
    kind: Kind = "regular"
    rope: dict[str, Any] = field(default_factory=dict)  # the rotary override's entries
    flags: dict[str, Any] = field(default_factory=dict)  # without keys and passwords
    learning_rate: float | None = None  # of the next step
    earlier_rollouts: int = 0  # that the weights had been trained on before rollout 0, in earlier stages
    draft_adam_steps: int = 0  # the MTP head has an optimizer of its own

    @property
    def rollouts_trained(self) -> int:
        return self.earlier_rollouts + self.rollout_id + 1


def iteration_folder(root: Path, rollout_id: int) -> Path:
    return root / f"iter_{rollout_id:07d}"


def partial_folder(root: Path, rollout_id: int) -> Path:
    return iteration_folder(root, rollout_id).with_suffix(".partial")


def data_state_path(root: Path, rollout_id: int) -> Path:
    return root / "rollout" / f"data_state_{rollout_id:07d}.msgpack"


def run_folder(folder: Path) -> Path:
    """The --save folder that holds the checkpoint `folder`, or `folder` if it is not one checkpoint."""
    if not (folder / MANIFEST_FILE).exists():
        return folder
    return (folder if re.fullmatch(r"iter_\d+", folder.name) else folder.resolve()).parent  # such as a link `best`


def saved_ids(root: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in root.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))


def latest_folder(root: Path) -> Path | None:
    """The checkpoint that the pointer file names. Editing that file is how a run is rolled back."""
    pointer = root / LATEST_FILE
    if not pointer.exists():
        ids = saved_ids(root)
        return iteration_folder(root, ids[-1]) if ids else None
    text = pointer.read_text(errors="replace").strip()
    if text != "release" and not text.isdecimal():
        raise UsageError(f"{pointer} must hold a rollout id, not {text[:40]!r}")
    folder = root / text if text == "release" else iteration_folder(root, int(text))
    if not folder.is_dir():
        raise UsageError(f"{pointer} names {folder.name}, which is not there")
    return folder


def read_manifest(folder: Path) -> Manifest:
    """Also checks that every file is there at its full size, and that the small ones are unchanged."""
    try:
        manifest = _parse_manifest(folder / MANIFEST_FILE)
        for name, size in manifest.file_sizes.items():
            if (found := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes instead of {size}")
        for name, crc in manifest.file_crcs.items():
            if zlib.crc32((folder / name).read_bytes()) != crc:
                raise ValueError(f"{name} does not match its checksum")
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(
            f"the checkpoint {folder} is damaged ({error}). To resume from an earlier one, write its rollout id "
            f"to {folder.parent / LATEST_FILE}"
        ) from None
    return manifest


def _parse_manifest(path: Path) -> Manifest:
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {values['format_version']}; upgrade slimecp to read it")
        if values["format_version"] != 1 and values.pop("crc") != _crc(values):
            raise ValueError("it does not match its checksum")
        return Manifest(**values)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def _crc(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def commit(root: Path, manifest: Manifest, keep_last: int | None) -> None:
    """Turns the finished partial folder into the latest checkpoint."""
    seal(root, manifest)
    publish(root, manifest.rollout_id, keep_last)


def seal(root: Path, manifest: Manifest) -> None:
    """Makes the partial folder a whole checkpoint in all but its name."""
    partial = partial_folder(root, manifest.rollout_id)
    files = sorted(partial.iterdir())
    sizes = {path.name: path.stat().st_size for path in files}
    crcs = {path.name: zlib.crc32(path.read_bytes()) for path in files if path.suffix != ".distcp"}
    values = asdict(replace(manifest, file_sizes=sizes, file_crcs=crcs, format_version=FORMAT_VERSION))
    write_durably(partial / MANIFEST_FILE, json.dumps(values | {"crc": _crc(values)}, indent=2).encode())


def publish(root: Path, rollout_id: int, keep_last: int | None) -> None:
    partial, final = partial_folder(root, rollout_id), iteration_folder(root, rollout_id)
    if final.exists():  # the run was rolled back past it
        spare_names = (final.with_suffix(f".replaced-{number}") for number in range(1, 10_000))
        final.rename(next(name for name in spare_names if not name.exists()))
    partial.rename(final)
    write_durably(root / LATEST_FILE, str(rollout_id).encode())
    remove_superseded(root, keep_last)


def remove_superseded(root: Path, keep_last: int | None) -> None:
    latest = latest_folder(root)
    for old in _superseded(root, int(latest.name.removeprefix("iter_")), keep_last) if latest else ():
        if (iteration_folder(root, old) / BEST_FILE).exists():
            continue
        shutil.rmtree(iteration_folder(root, old).rename(partial_folder(root, old)))
        remove_data_state(root, old)


def _superseded(root: Path, latest: int, keep_last: int | None) -> list[int]:
    ours = [i for i in saved_ids(root) if i <= latest and (iteration_folder(root, i) / MANIFEST_FILE).exists()]
    kinds = {i: _manifest_value(iteration_folder(root, i), "kind") for i in ours}
    if kinds.get(latest) == "rescue":
        return []
    counted = [i for i in ours if kinds[i] != "safety"]
    return [i for i in ours if kinds[i] == "safety" and i != latest] + (counted[:-keep_last] if keep_last else [])


def _manifest_value(folder: Path, name: str) -> Any:
    try:
        return getattr(_parse_manifest(folder / MANIFEST_FILE), name)
    except (OSError, ValueError, AttributeError, UsageError):
        return None


def remove_data_state(root: Path, rollout_id: int) -> None:
    """It holds the partial-rollout buffer, which can be large."""
    path = data_state_path(root, rollout_id)
    for file in path.parent.glob(f"{path.stem}.*"):
        file.unlink()


def remove_partial_folders(root: Path, actor_root: Path | None = None) -> None:
    """With `actor_root`, a critic's checkpoint stays if its actor's was committed: it lacks only its name."""
    for folder in root.glob("iter_*.partial"):
        pair_id = _manifest_value(folder, "pair_id")
        if not (actor_root and pair_id and pair_id == _manifest_value(actor_root / folder.stem, "pair_id")):
            shutil.rmtree(folder)
