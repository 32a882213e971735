"""FP8 engines: the bytes of a sync, and what --quantization-aware gains.

python -m benchmarks.fp8 [sync] [rounding]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from benchmarks.memory import configure
from benchmarks.models import smollm2
from benchmarks.tables import table
from benchmarks.weight_sync import COLOCATED, trace_sync
from harness.models import load_reference
from slimecp.blocks.fp8 import BLOCK, is_usually_quantised
from slimecp.ops.fp8 import CODES, LARGEST_CODE, dequantise, quantise

FP8 = "--sglang-quantization fp8"
# So that the quantiser takes no memory on tensors without data, as on a GPU.
_TRACED = f"{COLOCATED} --gdn-backend triton"
_QUESTIONS = (
    "Why is the sky blue?",
    "What is 17 times 23? Show your work.",
    "Write a Python function that sorts words.",
)
_ANSWER_TOKENS = 48


def sync_rows(folder):
    rows = []
    for size, flags in ("27B", _TRACED), ("35B-A3B", f"{_TRACED} --expert-model-parallel-size 8"):
        plain = trace_sync(configure(folder, size, flags))
        for card, capability in ("sm_90", (9, 0)), ("sm_100", (10, 0)):
            fp8 = trace_sync(configure(folder, size, f"{flags} {FP8}"), capability)
            row = {"model": size, "card": card, "GB sent": fp8.bytes_sent / 1e9, "in bf16": plain.bytes_sent / 1e9}
            between_stages = fp8.bytes_between_stages / plain.bytes_between_stages
            rows.append(
                row | {"ratio": f"{fp8.bytes_sent / plain.bytes_sent:.3f}", "between stages": f"{between_stages:.3f}"}
            )
    return rows


def _fp8_product(linear, x):
    """As on a GPU: bf16 activations, rounded to FP8 with a scale for each token and 128 channels."""
    groups = F.pad(x.bfloat16().float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / LARGEST_CODE
    rounded = ((groups / scales).to(CODES).float() * scales).flatten(-2)[..., : x.shape[-1]]
    return F.linear(rounded, linear.weight).bfloat16().float()


@torch.no_grad()
def rounding_rows(_):
    """The mean absolute log-prob difference on the model's answers, weighted by the imitated engine's probabilities."""
    model, tokenizer = load_reference(smollm2()), AutoTokenizer.from_pretrained(smollm2())
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    tokenizer.padding_side = "left"
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    lengths = {"min_new_tokens": _ANSWER_TOKENS, "max_new_tokens": _ANSWER_TOKENS}
    tokens = model.generate(**asked, **lengths, do_sample=True, top_k=0)
    mask = F.pad(asked["attention_mask"], (0, _ANSWER_TOKENS), value=1)

    def log_probs():
        return model(tokens, mask, logits_to_keep=_ANSWER_TOKENS + 1).logits[:, :-1].log_softmax(-1)

    plain = log_probs()
    projections = [module for name, module in model.named_modules() if is_usually_quantised(f"{name}.weight")]
    for linear in projections:
        dequantise(*quantise(linear.weight), out=linear.weight)
    aware = log_probs()
    for linear in projections:
        linear.forward = partial(_fp8_product, linear)
    engine = log_probs()
    gaps = [float((engine.exp() * (engine - each).abs()).sum(-1).mean()) for each in (plain, aware)]
    return [{"plain trainer": f"{gaps[0]:.3f}", "rounded weights": f"{gaps[1]:.3f}", "ratio": gaps[1] / gaps[0]}]


def main():
    parts = {"sync": sync_rows, "rounding": rounding_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for part in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            print(table(parts[part](Path(folder))), flush=True)


if __name__ == "__main__":
    main()
