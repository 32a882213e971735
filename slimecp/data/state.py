"""The data position and the partial-rollout buffer, as saved with a checkpoint."""

import io
import logging
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from slimecp.data.prompt_stream import Position
from slimecp.errors import JobError, UsageError
from slimecp.sample import Group, Sample
from slimecp.system.durable import write_durably

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DataState:
    position: Position
    prompt_count: int
    metadata: dict[str, Any]  # whatever plugins keep on the data source
    buffer: list[Group]

    def encode(self) -> bytes:
        stored = vars(self) | {"format_version": FORMAT_VERSION, "position": asdict(self.position)}
        # The last entry's value, and so the last four bytes, is the checksum of all before them.
        body = msgpack.packb(stored | {"crc": bytes(4)}, default=_storable, unicode_errors="surrogatepass")[:-4]
        return body + zlib.crc32(body).to_bytes(4)


def state_path(checkpoint_folder: str | Path, rollout_id: int) -> Path:
    return Path(checkpoint_folder) / "rollout" / f"data_state_{rollout_id:07d}.msgpack"


def write_state(path: Path, encoded: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, encoded)
    except OSError as error:
        raise JobError(f"cannot save the data position to {path}: {error}") from None


def read_state(path: Path) -> DataState:
    if not path.exists():
        raise UsageError(f"--load: {path} is missing, so resuming would repeat or skip prompts")
    try:
        encoded = path.read_bytes()
        stored = msgpack.unpackb(encoded, strict_map_key=False, unicode_errors="surrogatepass")
        if (version := stored["format_version"]) != FORMAT_VERSION:
            raise UsageError(f"--load: {path} has format version {version}; this release reads {FORMAT_VERSION}")
        if "crc" in stored and stored["crc"] != zlib.crc32(encoded[:-4]).to_bytes(4):
            raise ValueError("it does not match its checksum")
        position = Position(**stored["position"])
        return DataState(position, stored["prompt_count"], stored["metadata"], _restore(stored["buffer"]))
    except (OSError, ValueError, KeyError, TypeError, msgpack.UnpackException) as error:
        raise UsageError(f"--load: {path} is damaged: {error!r}") from None


def write_untrained(checkpoint_folder: str | Path, rollout_id: int, groups: list[Group]) -> None:
    """The prompts that a stream had fetched and not used up. They have their own file, since any data source may
    have given them."""
    path = _untrained_path(checkpoint_folder, rollout_id)
    if groups:
        write_state(path, DataState(Position(), 0, {}, groups).encode())
    elif path.exists():  # from an earlier run in this folder
        path.unlink()


def read_untrained(checkpoint_folder: str | Path, rollout_id: int) -> list[Group]:
    path = _untrained_path(checkpoint_folder, rollout_id)
    return read_state(path).buffer if path.exists() else []


def _untrained_path(checkpoint_folder: str | Path, rollout_id: int) -> Path:
    return state_path(checkpoint_folder, rollout_id).with_suffix(".untrained.msgpack")


def _storable(value: Any) -> Any:
    if isinstance(value, Sample):
        return value.to_dict() | {"rollout_routed_experts": _as_npy(value.rollout_routed_experts)}
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    logger.warning("A buffered sample holds a %s, which is saved as text", type(value).__name__)
    return str(value)


def _as_npy(routed_experts: Any) -> bytes | None:
    """They are too many for lists."""
    if routed_experts is None:
        return None
    np.save(file := io.BytesIO(), np.asarray(routed_experts), allow_pickle=False)
    return file.getvalue()


def _restore(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_restore(item) for item in stored]
    sample = Sample.from_dict(stored)
    if isinstance(sample.rollout_routed_experts, bytes):
        sample.rollout_routed_experts = np.load(io.BytesIO(sample.rollout_routed_experts))
    return sample
