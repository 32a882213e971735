"""Records where a sample's time went, as plain data in `sample.trace["events"]`."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from slimecp.sample import Sample, flatten

_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_TIMINGS = ("_latency", "_time", "_duration", "_throughput")


@dataclass
class Span:
    attrs: dict[str, Any]

    def set(self, key: str, value: Any) -> "Span":
        return self.update({key: value})

    def update(self, attrs: Mapping[str, Any] | None) -> "Span":
        self.attrs.update(attrs or {})
        return self


def trace_event(target: Any, name: str, *, attrs: Mapping[str, Any] | None = None) -> None:
    """`target` is a sample, or any nesting of them."""
    _record(target, {"type": "event", "name": name, "ts": time.time(), "attrs": dict(attrs or {})})


@contextmanager
def trace_span(target: Any, name: str, *, attrs: Mapping[str, Any] | None = None) -> Iterator[Span]:
    span, started, clock = Span(dict(attrs or {})), time.time(), time.perf_counter()
    try:
        yield span
    except BaseException as error:
        span.set("error_type", type(error).__name__)
        raise
    finally:
        seconds = time.perf_counter() - clock
        _record(target, {"type": "span", "name": name, "ts": started, "duration": seconds, "attrs": span.attrs})


def trace_function(
    name: str,
    *,
    target: str | None = None,
    target_getter: Callable[..., Any] | None = None,
    attrs_getter: Callable[..., Mapping[str, Any] | None] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A span for each call, on the parameter named `target`, or else on every sample among the arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def span(args: Any, kwargs: Any) -> AbstractContextManager[Span]:
            if target_getter:
                traced = target_getter(*args, **kwargs)
            else:
                arguments = inspect.signature(function).bind(*args, **kwargs).arguments
                traced = arguments.get(target) if target else list(arguments.values())
            return trace_span(traced, name, attrs=attrs_getter(*args, **kwargs) if attrs_getter else None)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with span(args, kwargs):
                return await function(*args, **kwargs)

        def calling(*args: Any, **kwargs: Any) -> Any:
            with span(args, kwargs):
                return function(*args, **kwargs)

        wrapper = functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else calling)
        vars(wrapper)["__signature__"] = inspect.signature(function)  # a hook is offered only the keywords it names
        return wrapper

    return decorate


def build_sglang_meta_trace_attrs(meta: Mapping[str, Any]) -> dict[str, Any]:
    attrs = {key: value for key, value in meta.items() if key in _TOKEN_COUNTS or key.endswith(_TIMINGS)}
    attrs["finish_reason"] = (meta.get("finish_reason") or {}).get("type")
    return {key: value for key, value in attrs.items() if value is not None}


def _record(target: Any, event: dict[str, Any]) -> None:
    for sample in flatten([target]):
        if isinstance(sample, Sample):
            vars(sample).setdefault("trace", {}).setdefault("events", []).append(dict(event))
