"""The data position and the partial-rollout buffer, as saved with a checkpoint."""

import io
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from slimecp.data.prompt_stream import Position
from slimecp.data.prompts import Prompt
from slimecp.data.stored_values import pack, unpack
from slimecp.errors import JobError, UsageError
from slimecp.sample import Group, Sample
from slimecp.system.durable import write_durably
from slimecp.weights.checkpoint_folder import data_state_path

FORMAT_VERSION = 2
_UNSTORABLE = (TypeError, ValueError, RecursionError)


@dataclass(frozen=True)
class DataState:
    position: Position
    prompt_count: int
    metadata: dict[str, Any]  # whatever plugins keep on the data source
    buffer: list[Group]
    prompts_crc: int | None = None  # version 1 did not store it
    solved: dict[str, list[int]] = field(default_factory=dict)  # see `SolvedPrompts`

    def encode(self) -> bytes:
        stored = vars(self) | {"format_version": FORMAT_VERSION, "position": asdict(self.position)}
        try:
            # The last entry's value, and so the last four bytes, is the checksum of all before them.
            body = pack(stored | {"crc": bytes(4)})[:-4]
        except _UNSTORABLE as error:
            raise UsageError(
                f"the data source's {self._unstorable_part()} cannot be saved: {error}. Keep there only numbers, text, "
                "arrays, tensors, samples and Python's own containers, or give the source its own `save` and `load`"
            ) from None
        return body + zlib.crc32(body).to_bytes(4)

    def _unstorable_part(self) -> str:
        for key, value in self.metadata.items():
            try:
                pack([key, value])
            except _UNSTORABLE:
                return f"metadata[{key!r}]"
        return "metadata or buffer"


def prompts_crc(prompts: Iterable[Prompt]) -> int:
    packer = msgpack.Packer(default=_plain, unicode_errors="surrogatepass")
    crc = 0
    for prompt in prompts:
        images = [image.checksum for image in prompt.images]
        crc = zlib.crc32(packer.pack([prompt.content, prompt.label, prompt.metadata, *images]), crc)
    return crc


def _plain(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray) else str(value)


def state_path(checkpoint_folder: str | Path, rollout_id: int) -> Path:
    return data_state_path(Path(checkpoint_folder), rollout_id)


def write_state(path: Path, encoded: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, encoded)
    except OSError as error:
        raise JobError(f"cannot save the data position to {path}: {error}") from None


def read_state(path: Path) -> DataState:
    if not path.exists():
        raise UsageError(
            f"--load: {path} is missing, so resuming would repeat or skip prompts. --finetune takes the weights alone"
        )
    try:
        encoded = path.read_bytes()
        stored = unpack(encoded)
        if (version := stored["format_version"]) not in (1, FORMAT_VERSION):
            raise UsageError(f"--load: {path} has format version {version}; upgrade slimecp to read it")
        if (version > 1 or "crc" in stored) and stored["crc"] != zlib.crc32(encoded[:-4]).to_bytes(4):
            raise ValueError("it does not match its checksum")
        position, crc = Position(**stored["position"]), stored.get("prompts_crc")
        position.sets = {name: Position(**each) for name, each in stored["position"].get("sets", {}).items()}
        buffer = _restore(stored["buffer"]) if version == 1 else stored["buffer"]
        return DataState(position, stored["prompt_count"], stored["metadata"], buffer, crc, stored.get("solved", {}))
    except UsageError:
        raise
    except Exception as error:  # the readers of arrays and tensors have errors of their own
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


def _restore(stored: Any) -> Any:
    """A buffer of format version 1."""
    if isinstance(stored, list):
        return [_restore(item) for item in stored]
    sample = Sample.from_dict(stored)
    if isinstance(sample.rollout_routed_experts, bytes):
        sample.rollout_routed_experts = np.load(io.BytesIO(sample.rollout_routed_experts))
    return sample
