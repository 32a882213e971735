"""Shows samples turn by turn, with what is trained on marked. Every text is escaped, and none is cut."""

import json
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from slimecp.config.redaction import redacted
from slimecp.tracking.report.kept_samples import KeptSamples
from slimecp.tracking.report.scales import short
from slimecp.tracking.samples_file import evenly_picked

_FOLDED_FROM = 1500  # characters
_PREVIEW = 400  # from each end: the question and the answer usually come last
_OF_THE_PROMPT = ("source", "images", "image_count", "prompt", "label", "metadata")
_THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
_TURN_START = re.compile(r"(?=<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\uff5c(?:User|Assistant)\uff5c>)")


def sample_groups(kept: KeptSamples, count: int, heading: str, is_training: bool) -> str:
    """Up to `count` steps, spread evenly from the first to the last. `heading` goes before each step's number."""
    steps = evenly_picked(list(kept), count)
    return "".join(
        f"<details{' open' if is_training and step == steps[-1] else ''}>"
        f"<summary>{escape(heading)} {step + is_training}</summary>{_step(kept.line(step))}</details>"
        for step in steps
    )


def _step(line: dict[str, Any]) -> str:
    spread = f'<div class="samples">{"".join(map(_sample, _dicts(line["samples"])))}</div>'
    groups = [_group("One prompt's samples", group) for group in _dicts([line.get("group")])]
    dropped = [_group(f"A group dropped for {group.get('reason')}", group) for group in _dicts(line.get("dropped"))]
    heading = "<h4>From the whole batch, lowest reward first</h4>" if groups or dropped else ""
    return "".join([*groups, *dropped, heading, spread])


def _group(title: str, group: dict[str, Any]) -> str:
    """What all its samples have in common is shown once, above them."""
    samples = _dicts(group.get("samples"))
    rewards = [short(each, 4) for each in _as_list(group.get("rewards")) if isinstance(each, int | float)]
    heading = f"<h4>{escape(title)} <small>{len(samples)} shown · rewards {', '.join(rewards)}</small></h4>"
    if len(samples) < 2:
        return f'{heading}<div class="samples">{"".join(map(_sample, samples))}</div>'
    same = [key for key in _OF_THE_PROMPT if all(each.get(key) == samples[0].get(key) for each in samples)]
    common = _fields({key: samples[0].get(key) for key in same}, [])
    members = "".join(_sample({key: value for key, value in each.items() if key not in same}) for each in samples)
    return f'{heading}{f"<article>{common}</article>" if same else ""}<div class="group">{members}</div>'


def _sample(sample: dict[str, Any]) -> str:
    runs = [run for run in _dicts(sample.get("mask")) if isinstance(run.get("tokens"), int)]
    reward = sample.get("reward")
    heading = f"Reward {short(reward, 4)}" if isinstance(reward, float) else "No reward"
    for key, name in (("advantage", "advantage"), ("final_reward", "given to the trainer as")):
        if isinstance(value := sample.get(key), float):
            heading += f" · {name} {'+' * (value > 0)}{short(value)}"
    facts = escape(" · ".join(_facts(sample, runs)))
    return f"<article><b>{heading}</b> <small>{facts}</small>{_fields(sample, runs)}</article>"


def _fields(sample: dict[str, Any], runs: list[dict[str, Any]]) -> str:
    fields = {
        "Data set": _turns(sample.get("source")),
        "Images": _images(sample),
        "Prompt": _turns(sample.get("prompt")),
        "Response": "".join(_response(str(sample.get("response") or ""), runs)),
        "Loss mask": _mask_in_words(runs),
        "Label": _turns(sample.get("label")),
        "Reward parts": _structure(sample.get("reward_parts")),
        "Metadata": _structure(sample.get("metadata")),
    }
    return f"<dl>{''.join(f'<dt>{name}</dt><dd>{content}</dd>' for name, content in fields.items() if content)}</dl>"


def _images(sample: dict[str, Any]) -> str:
    shown = [each for each in _dicts(sample.get("images")) if _THUMBNAIL.fullmatch(str(each.get("thumbnail")))]
    captions = [escape(f"{each.get('number')} of {sample.get('image_count')}: {each.get('size')}") for each in shown]
    return "".join(
        f'<figure><img alt="Image {caption}" src="{each["thumbnail"]}"><small>{caption}</small></figure>'
        for each, caption in zip(shown, captions, strict=True)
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
    return _folded(json.dumps(redacted(value), ensure_ascii=False, indent=1)) if value else ""


def _folded(text: str) -> str:
    if len(text) < _FOLDED_FROM:
        return escape(text)
    preview = f"<span>{escape(text[:_PREVIEW])} … {escape(text[-_PREVIEW:])}</span>"
    return f"<details><summary><small>{len(text):,} characters</small>{preview}</summary>{escape(text)}</details>"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dicts(value: Any) -> list[dict[str, Any]]:
    return [each for each in _as_list(value) if isinstance(each, dict)]
