"""Shows samples turn by turn, with what is trained on marked. Every text is escaped, and none is cut."""

import json
import re
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from slimecp.tracking.report.scales import short

_FOLDED_FROM = 1500  # characters
_PREVIEW = 400  # from each end: the question and the answer usually come last
_TURN_START = re.compile(r"(?=<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\uff5c(?:User|Assistant)\uff5c>)")


def sample_groups(by_step: Mapping[int, list[dict[str, Any]]], count: int, heading: str, last_open: bool) -> str:
    """Up to `count` steps, spread evenly from the first to the last. `heading` goes before each step's number."""
    steps = list(by_step)
    shown = sorted({steps[pick * (len(steps) - 1) // (count - 1)] for pick in range(count)}) if steps else []
    return "".join(
        f"<details{' open' if last_open and step == steps[-1] else ''}><summary>{escape(heading)} {step}</summary>"
        f'<div class="samples">{"".join(map(_sample, by_step[step]))}</div></details>'
        for step in shown
    )


def _sample(sample: dict[str, Any]) -> str:
    runs = [run for run in _as_list(sample.get("mask")) if isinstance(run, dict) and isinstance(run.get("tokens"), int)]
    fields = {
        "Prompt": _turns(sample.get("prompt")),
        "Response": "".join(_response(str(sample.get("response") or ""), runs)),
        "Loss mask": _mask_in_words(runs),
        "Label": _turns(sample.get("label")),
        "Reward parts": _structure(sample.get("reward_parts")),
        "Metadata": _structure(sample.get("metadata")),
    }
    texts = "".join(f"<dt>{name}</dt><dd>{content}</dd>" for name, content in fields.items() if content)
    reward = sample.get("reward")
    heading = f"Reward {short(reward, 4)}" if isinstance(reward, float) else "No reward"
    return (
        f"<article><b>{heading}</b> <small>{escape(' · '.join(_facts(sample, runs)))}</small><dl>{texts}</dl></article>"
    )


def _facts(sample: dict[str, Any], runs: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{sample.get('response_length')} tokens"
    if not all(run.get("trained") for run in runs):
        yield f"{sum(run['tokens'] for run in runs if run.get('trained'))} trained"
    yield str(sample.get("status"))
    if sample.get("removed"):
        yield "removed from the loss"
    if versions := _as_list(sample.get("weight_versions")):
        yield f"weight version {', '.join(map(str, versions))}"


def _response(text: str, runs: list[dict[str, Any]]) -> Iterator[str]:
    start = 0
    for run in runs if _has_places(runs) else ():
        kind, words = ("trained", "trained") if run.get("trained") else ("masked", "masked: not trained")
        piece = text[start : start + run["characters"]]
        start += len(piece)
        yield f'<div class="{kind}"><small>{run["tokens"]:,} tokens, {words}</small>{_turns(piece)}</div>'
    yield _turns(text[start:])


def _mask_in_words(runs: list[dict[str, Any]]) -> str:
    """For a run whose checkpoint had no tokenizer.json to find the places with."""
    if _has_places(runs) or all(run.get("trained") for run in runs):
        return ""
    return _folded(", ".join(f"{run['tokens']} {'trained' if run.get('trained') else 'masked'}" for run in runs))


def _has_places(runs: list[dict[str, Any]]) -> bool:
    return all(isinstance(run.get("characters"), int) for run in runs)


def _turns(content: Any) -> str:
    turns = content if isinstance(content, list) else [] if content is None else _TURN_START.split(str(content))
    return "".join(f'<div class="turn">{_folded(str(turn))}</div>' for turn in turns if turn)


def _structure(value: Any) -> str:
    return _folded(json.dumps(value, ensure_ascii=False, indent=1)) if value else ""


def _folded(text: str) -> str:
    if len(text) < _FOLDED_FROM:
        return escape(text)
    preview = f"<span>{escape(text[:_PREVIEW])} … {escape(text[-_PREVIEW:])}</span>"
    return f"<details><summary><small>{len(text):,} characters</small>{preview}</summary>{escape(text)}</details>"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
