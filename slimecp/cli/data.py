"""`slimecp data`: loads the prompt file as training would, and shows what it holds."""

import json
import statistics
from argparse import Namespace
from collections.abc import Sequence

from slimecp.config import parse_config
from slimecp.config.sections.generation import SFT_ROLLOUT
from slimecp.data.prompts import Prompt
from slimecp.data.settings import args_by_set, load_training_prompts
from slimecp.generation import sft
from slimecp.hooks.args import flat_args

_SHOWN_CHARACTERS = 400


def main(argv: list[str]) -> int:
    args = flat_args(parse_config([word for word in argv if word != "--json"], purpose="data"))
    for own in args_by_set(args):
        _show(own, "--json" in argv)
    return 0


def _show(args: Namespace, as_json: bool) -> None:
    prompts = load_training_prompts(args, "--prompt-data", args.prompt_data)
    if args.rollout_function_path == SFT_ROLLOUT and args.hf_checkpoint:
        sft.check_conversations(args, prompts, f"--prompt-data {args.prompt_data}")
    if as_json:
        for prompt in prompts:
            print(json.dumps({"prompt": prompt.content, "label": prompt.label}, default=str))
    else:
        print(_summary(args.prompt_data, prompts))


def _summary(path: str, prompts: Sequence[Prompt]) -> str:
    lengths = [_characters(prompt) for prompt in prompts]
    conversations = sum(not isinstance(prompt.content, str) for prompt in prompts)
    return (
        f"{path}: {len(prompts)} prompts ({len(prompts) - conversations} text, {conversations} message lists)\n"
        f"Characters: min {min(lengths)}, median {statistics.median_low(lengths)}, max {max(lengths)}\n"
        f"{_images(prompts)}"
        f"First prompt: {_shortened(prompts[0].content)}\n"
        f"First label: {_shortened(prompts[0].label)}\n"
        "With --json, every row is printed."
    )


def _images(prompts: Sequence[Prompt]) -> str:
    if not (tokens := [image.tokens for prompt in prompts for image in prompt.images]):
        return ""
    return f"Images: {len(tokens)}, of {min(tokens)} to {max(tokens)} tokens\n"


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt.content, str):
        return len(prompt.content)
    return sum(len(str(message.get("content") or "")) for message in prompt.content)


def _shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
