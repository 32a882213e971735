"""Proof that a weight sync is complete. SGLang reports success for names it ignores, and never misses a tensor."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from slimecp.blocks import Architecture
from slimecp.blocks.fp8 import SCALE_SUFFIX
from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import Part, table_tensors
from slimecp.engine.client import EngineClient
from slimecp.engine.sync.transport import selector
from slimecp.errors import JobError
from slimecp.system.threads import for_each
from slimecp.weights.hf_folder import plain_name

_USUAL_ENDS = (
    ".weight",
    "_weight",
    ".bias",
)  # SGLang fuses and renames modules, but keeps the ends of names
_DRAFT = "draft."  # SGLang puts it before the names of a draft's checksums
_LENT_TO_DRAFT = {f"{_DRAFT}model.embed_tokens.weight", f"{_DRAFT}lm_head.weight"}  # the policy's own tensors
_NAMES_SHOWN = 12
_USUALLY_FP8 = re.compile(r".*\.((qkv|o|out|gate_up|down)_proj\.weight|in_proj_qkvz\.weight|w13_weight|w2_weight)")

type Checksums = list[dict[str, str]]  # for each rank of an engine, by the engine's tensor names


def prove_complete(engines: Sequence[EngineClient], model: Architecture, send: Callable[[], None]) -> list[Checksums]:
    """Sends the weights over random ones, and raises `JobError` if any random value is left. Returns checksums.

    Getting the checkpoint's checksums back settles it. If the trainer has other weights, as after a resume, we send
    once more over new random values: two sends agree only if both overwrite everything, down to one part of a fused
    projection or one expert. An FP8 matrix's checksum is of codes times scales, so it needs both.
    """
    before = for_each(engines, _checksums)
    served = {name for ranks in before for rank in ranks for name in rank}
    to_reset = {name for name in served if model.trains_draft or not name.startswith(_DRAFT)}
    untrained = sorted({name.removeprefix(_DRAFT) for name in to_reset - _trained(served, model)})

    def send_over_noise() -> list[Checksums]:
        for_each(engines, lambda engine: _check(engine, model, "reset_tensors", skip_tensor_list=untrained))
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


def check_kept(engine: EngineClient, model: Architecture, earlier: Checksums, later: Checksums) -> None:
    """Raises `JobError` if a release of the weights' memory took a tensor with it that no sync brings back."""
    changed = {name for one, other in zip(earlier, later, strict=True) for name in one if one[name] != other.get(name)}
    changed -= _trained({name for rank in earlier for name in rank}, model) if changed else set()
    if lost := {name for name in changed if not model.leaves_untrained(name)}:  # which text prompts never reach
        raise JobError(f"{engine} lost these tensors with its memory, and the trainer has none: {_listed(lost)}")


def check_fp8(engine: EngineClient, model: Architecture, checksums: Checksums) -> None:
    """Raises `JobError` if the engine has no scales for a matrix. It would take our codes for the weights."""
    # Whatever it is told to skip, SGLang reports each tensor that has scales.
    scaled = set(_check(engine, model, "checksum", skip_tensor_list=[""])["ranks"][0]["checksums"])
    sent = (name for name in checksums[0] if _is_synced(name, model) and model.addition_of(name) is not Part.TOWER)
    plain = set(filter(_USUALLY_FP8.fullmatch, sent)) - scaled
    if plain and not (model.stored_in_fp8 and scaled):  # such a checkpoint may leave some layers out
        raise JobError(f"the weight sync sends FP8, but {engine} does not have these in block FP8: {_listed(plain)}")


def check_names(sent: Iterable[str], model_dir: Path) -> None:
    """Raises `JobError` for a name that the checkpoint, and so the engine, does not have."""
    known: set[str] = set()
    for path in model_dir.glob("*.safetensors"):
        with safe_open(path, framework="numpy") as shard:
            known.update(map(_plain_name, shard.keys()))
    if unknown := {name for name in sent if _plain_name(name) not in known}:
        raise JobError(f"the weight sync sent tensors that {model_dir} does not have: {_listed(unknown)}")


def _trained(served: set[str], model: Architecture) -> set[str]:
    """Those of an engine's tensors that a sync must set. The rest are constants, scales and the untrained parts."""
    renamed = dict(pair for spec in model.specs for pair in spec.engine_endings)
    stored = {name.rpartition(".")[2] for name in table_tensors(weight_table(model))}
    ends = {f".{renamed.get(end, end)}" for end in stored}.difference(_USUAL_ENDS)
    trained = {name for name in served if name.endswith((*_USUAL_ENDS, *ends)) and _is_synced(name, model)}
    if unseen := {f"*{end}" for end in ends if not any(name.endswith(end) for name in trained)}:
        raise JobError(f"the weight sync cannot be proven complete: the engines have no tensor named {_listed(unseen)}")
    return trained


def _is_synced(name: str, model: Architecture) -> bool:
    if name.startswith(_DRAFT):
        return model.trains_draft or name in _LENT_TO_DRAFT
    return not model.leaves_untrained(name)


def _plain_name(name: str) -> str:
    # A checkpoint that the engine quantised as it started has no scales.
    return plain_name(name.removesuffix(SCALE_SUFFIX))


def _checksums(engine: EngineClient) -> Checksums:
    """Also of a draft that is not trained, which must outlive each release of the memory."""
    return [rank["checksums"] for rank in engine.post("/weights_checker", action="checksum", selector="all")["ranks"]]


def _check(engine: EngineClient, model: Architecture, action: str, **fields: object) -> dict[str, Any]:
    return dict(engine.post("/weights_checker", action=action, selector=selector(model), **fields))


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more
