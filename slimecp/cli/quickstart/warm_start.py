"""A short supervised warm start, which stands in for pre-training.

It teaches the model to answer with one of the prompt's digits, drawn at random, and then stop. Which digit is right
is left for RL to find, so the model starts at chance: one in five.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

_STEPS, _BATCH, _LEARNING_RATE = 240, 32, 3e-3


def warm_start(model: Any, tokenizer: Any, prompts: Sequence[str]) -> Any:
    draw = random.Random(0)

    def next_batch() -> tuple[torch.Tensor, torch.Tensor]:
        texts = [prompt + draw.choice(prompt[:-1]) + tokenizer.eos_token for prompt in draw.sample(prompts, _BATCH)]
        tokens = torch.tensor(tokenizer(texts)["input_ids"])
        labels = tokens.clone()
        labels[:, :-2] = -100  # only the answer and the end of the turn are trained
        return tokens, labels

    return train_on(model, next_batch, _STEPS)


def train_on(model: Any, next_batch: Callable[[], tuple[torch.Tensor, torch.Tensor]], steps: int) -> Any:
    """From new initial weights. A batch is tokens and labels."""
    transformers.utils.logging.set_verbosity_error()  # it recommends GPU kernels
    torch.set_num_threads(1)  # the tensors are too small to gain from more
    _initialise(model)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 3 * (1 - step / steps)))
    for _ in range(steps):
        tokens, labels = next_batch()
        model(input_ids=tokens, labels=labels, use_cache=False, chunk_size=tokens.shape[1]).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def _initialise(model: Any) -> None:
    """transformers' defaults suit large models. At this size they forget the prompt, and learning stalls."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -2)
        elif "embed_tokens" in name:
            parameter.normal_()
        elif parameter.ndim > 1:
            writes_to_stream = name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight"))
            parameter.normal_(std=parameter.shape[-1] ** -0.5 * (0.3 if writes_to_stream else 1))
