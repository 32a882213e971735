"""Plugins' values as msgpack, so that they come back with their types, and reading them runs no code."""

import functools
import io
import logging
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PosixPath
from typing import Any

import msgpack
import numpy as np
import PIL.Image

from slimecp.image_spans import Image, ImageSpan
from slimecp.images import decoding
from slimecp.images.pictures import Picture, image_of
from slimecp.images.train_inputs import is_derived
from slimecp.sample import Sample

logger = logging.getLogger(__name__)

_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, deque, Counter)},
}
_BASES: dict[Any, Any] = {
    Mapping: dict,
    list | tuple | set: list,
    str: str,
    float: float,
}  # what stands in for a subclass


def _array(encoded: bytes) -> Any:
    return np.load(io.BytesIO(encoded), allow_pickle=False)


def _tensor(encoded: bytes) -> Any:
    from safetensors.torch import load

    return load(encoded)["tensor"]


# By the name that a value is stored under: what makes it again from its parts.
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, deque, Counter, OrderedDict)},
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "int": functools.partial(int, base=16),
    "path": Path,
    "array": _array,
    "scalar": lambda encoded: _array(encoded)[()],
    "tensor": _tensor,
    "sample": Sample.from_dict,
    "span": ImageSpan,
    "picture": Picture,
}


def pack(value: Any) -> bytes:
    """Raises TypeError for a value that would not come back as it is, unless a sample holds it."""
    return _pack(value, _refuse, {})


def unpack(encoded: bytes) -> Any:
    return _unpack(encoded, [])


def _unpack(encoded: bytes, images: list[Image]) -> Any:
    def build(_code: int, inner: bytes) -> Any:
        name, *parts = _unpack(inner, images)
        if name != "image":
            return _BUILDERS[name](*parts)
        if isinstance(parts[0], int):
            return images[parts[0]]
        images.append(decoding.decode(parts[0]))
        return images[-1]

    return msgpack.unpackb(
        encoded, ext_hook=build, object_pairs_hook=_mapping, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _pack(value: Any, otherwise: Callable[[Any], Any], images: dict[Image, int]) -> bytes:
    """An image is stored as a PNG where it first occurs, and after that as its number."""

    def extended(value: Any) -> Any:
        if isinstance(value, Sample):
            return msgpack.ExtType(0, _pack(["sample", _sample_fields(value)], _approximate, images))
        parts = _parts(value)
        if isinstance(value, Image):
            parts = ["image", images[value] if value in images else decoding.bytes_in(decoding.data_uri(value))]
            images.setdefault(value, len(images))
        return otherwise(value) if parts is None else msgpack.ExtType(0, _pack(parts, otherwise, images))

    return msgpack.packb(value, default=extended, strict_types=True, unicode_errors="surrogatepass")


def _parts(value: Any) -> list[Any] | None:
    """The name of its builder, and the builder's arguments."""
    kind = type(value)
    if kind in (tuple, set, frozenset):
        return [kind.__name__, list(value)]
    if kind is deque:
        return ["deque", list(value), value.maxlen]
    if kind in (Counter, OrderedDict):
        return [kind.__name__, dict(value)]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", getattr(value.default_factory, "__name__", None), dict(value)]
    if kind is int:  # beyond 64 bits, such as the state of a numpy generator
        return ["int", hex(value)]
    if kind is ImageSpan:
        return ["span", value.start, value.rows, value.columns, value.image]
    if isinstance(value, PIL.Image.Image):
        return ["picture", image_of(value)]
    if kind is PosixPath:
        return ["path", str(value)]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return ["array" if isinstance(value, np.ndarray) else "scalar", file.getvalue()]
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from safetensors.torch import save

        return ["tensor", save({"tensor": value.detach().cpu().contiguous()})]
    return None


def _sample_fields(sample: Sample) -> dict[str, Any]:
    experts = sample.rollout_routed_experts  # too many for lists
    fields = sample.to_dict() | {"rollout_routed_experts": None if experts is None else np.asarray(experts)}
    return fields | {"multimodal_train_inputs": None} if is_derived(sample.multimodal_train_inputs) else fields


def _refuse(value: Any) -> Any:
    what = "defaultdict with a factory of its own" if type(value) is defaultdict else type(value).__name__
    raise TypeError(f"it holds a {what}")


def _approximate(value: Any) -> Any:
    """A sample in flight may hold a client or a sandbox, which is no reason to end the job."""
    if isinstance(value, Enum) and isinstance(value, int | str):
        return value.value
    for kinds, plain in _BASES.items():
        if isinstance(value, kinds):
            return plain(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    _warn_of_text(type(value).__name__)
    return str(value)


@functools.cache
def _warn_of_text(kind: str) -> None:
    logger.warning("A buffered sample holds a %s, which is saved as text", kind)


def _mapping(pairs: Any) -> dict[Any, Any]:
    return {_as_key(key): value for key, value in pairs}


def _as_key(key: Any) -> Any:
    """Format version 1 stored tuples as lists, keys too."""
    return tuple(map(_as_key, key)) if isinstance(key, list) else key
