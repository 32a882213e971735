"""Proof that a weight sync is complete. SGLang reports success for names it ignores, and never misses a tensor."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from slimecp.engine.client import EngineClient
from slimecp.errors import JobError
from slimecp.system.threads import for_each

# The rest of an engine's state is rotary tables, scales and the vision tower, none of which the trainer holds.
_TRAINED = re.compile(r"(?!(.*\.)?visual\.).*([._]weight|\.bias|\.A_log|\.dt_bias)")
_NEVER_READ = re.compile(r"(.*\.)?visual\..*")  # prompts are text
_NAMES_SHOWN = 12

type Checksums = list[dict[str, str]]  # for each rank of an engine, by the engine's tensor names


def prove_complete(engines: Sequence[EngineClient], send: Callable[[], None]) -> list[Checksums]:
    """Sends the weights over random ones, and raises `JobError` if any random value is left. Returns checksums.

    Getting the checkpoint's checksums back settles it. If the trainer has other weights, as after a resume, we send
    once more over new random values: two sends agree only if both overwrite everything, down to one part of a fused
    projection or one expert.
    """
    before = for_each(engines, _checksums)
    untrained = sorted({name for ranks in before for name in ranks[0] if not _TRAINED.fullmatch(name)})

    def send_over_noise() -> list[Checksums]:
        for_each(engines, lambda engine: _check(engine, "reset_tensors", skip_tensor_list=untrained))
        send()
        return for_each(engines, _checksums)

    first = send_over_noise()
    if first == before:
        return first
    for engine, once, again in zip(engines, first, send_over_noise(), strict=True):
        ranks = zip(once, again, strict=True)
        if missing := {name for one, other in ranks for name in one if one[name] != other[name]}:
            raise JobError(f"the weight sync left all or part of these tensors of {engine} unset: {_listed(missing)}")
    return first


def check_kept(engine: EngineClient, earlier: Checksums, later: Checksums) -> None:
    """Raises `JobError` if a release of the weights' memory took a tensor with it that no sync brings back."""
    changed = {name for one, other in zip(earlier, later, strict=True) for name in one if one[name] != other.get(name)}
    if lost := {name for name in changed if not (_TRAINED.fullmatch(name) or _NEVER_READ.fullmatch(name))}:
        raise JobError(f"{engine} lost these tensors with its memory, and the trainer has none: {_listed(lost)}")


def check_names(sent: Iterable[str], model_dir: Path) -> None:
    """Raises `JobError` for a name that the checkpoint, and so the engine, does not have."""
    known: set[str] = set()
    for path in model_dir.glob("*.safetensors"):
        with safe_open(path, framework="numpy") as shard:
            known.update(map(_plain_name, shard.keys()))
    if unknown := {name for name in sent if _plain_name(name) not in known}:
        raise JobError(f"the weight sync sent tensors that {model_dir} does not have: {_listed(unknown)}")


def _plain_name(name: str) -> str:
    # SGLang takes the text model under either prefix, and experts fused or one by one.
    return re.sub(r"(?<=\.experts)\..*", "", name.replace("model.language_model.", "model."))


def _checksums(engine: EngineClient) -> Checksums:
    return [rank["checksums"] for rank in _check(engine, "checksum")["ranks"]]


def _check(engine: EngineClient, action: str, **fields: object) -> dict[str, Any]:
    return dict(engine.post("/weights_checker", action=action, selector="target", **fields))


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more
