"""The algorithms, straight from their definitions, on transformers and torch.optim.AdamW. No code of slimecp."""

import re
from dataclasses import dataclass

import torch

from harness.kimi import released_name
from harness.models import ROUTER_BIAS, load_reference

# A large epsilon keeps each weight's change proportional to its gradient, where the default would keep only its sign.
LR, ADAM_EPS, WEIGHT_DECAY, CLIP, TEMPERATURE = 0.05, 0.01, 0.1, 0.5, 0.7
ENTROPY_COEF, KL_COEF, CLIP_LOW, CLIP_HIGH = 0.01, 0.1, 0.2, 0.28
FLAGS = [
    *("--lr", LR, "--lr-decay-style", "constant", "--adam-eps", ADAM_EPS, "--adam-beta2", 0.98),
    *("--weight-decay", WEIGHT_DECAY, "--clip-grad", CLIP, "--rollout-temperature", TEMPERATURE),
    *("--entropy-coef", ENTROPY_COEF, "--eps-clip", CLIP_LOW, "--eps-clip-high", CLIP_HIGH),
    *("--use-kl-loss", "--kl-loss-coef", KL_COEF, "--kl-loss-type", "k3"),
]
RENAMED_ON_DISK = {
    "kimi_linear",
    "nemotron_h",
    "minimax_m2",
}  # transformers' modules have other names than these families' checkpoints


@dataclass
class Outcome:
    losses: list[float]
    grad_norms: list[float]
    weights: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor] | None = None  # of the last step, after clipping


def score(model, tokens, response_length, temperature=TEMPERATURE):
    tokens = torch.tensor(tokens, dtype=torch.long)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, len(tokens) - response_length - 1 : -1]
    log_softmax = (logits.float() / temperature).log_softmax(-1)
    chosen = log_softmax.gather(1, tokens[len(tokens) - response_length :, None])[:, 0]
    return chosen, -(log_softmax.exp() * log_softmax).sum(-1)


def text_weights(model, read=lambda parameter: parameter):
    """Under text-only names, with experts one by one."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(ROUTER_BIAS)]
    held = {name: read(each).detach().clone() for name, each in (*model.named_parameters(), *biases)}
    if getattr(getattr(model, "config", None), "model_type", None) in RENAMED_ON_DISK:
        from transformers.core_model_loading import revert_weight_conversion

        held = {released_name(name): value for name, value in revert_weight_conversion(model, held).items()}
    weights = {}
    for name, value in held.items():
        if "visual" in name:
            continue
        name = name.replace("language_model.", "")
        if fused := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            parts = fused[2].split("_")
            for expert, matrix in enumerate(value):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    weights[f"{fused[1]}.{expert}.{part}_proj.weight"] = rows
        else:
            weights[name] = value
    return weights


def adamw(model, lr=LR):
    """The parameters that are trained, and their optimizer."""
    trained = [parameter for name, parameter in model.named_parameters() if "visual" not in name]
    # Kimi Linear gives its vector of rates four axes.
    vectors = {p for name, p in model.named_parameters() if p.ndim == 1 or name.endswith("A_log")}
    groups = [
        {"params": [p for p in trained if p not in vectors], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p in vectors], "weight_decay": 0.0},
    ]
    return trained, torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.98), eps=ADAM_EPS)


def grpo(folder, reference_folder, steps, per_token=False, advantages=None, frozen=None):
    """One rollout. `steps` is a list of lists of sequences. `advantages`, by their index, replaces their `reward`.

    `frozen` is a regular expression for the names of parameters to leave alone. `folder` may be a loaded model.
    """
    model = folder if isinstance(folder, torch.nn.Module) else load_reference(folder)
    reference = load_reference(reference_folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and re.search(frozen, name)))
    trained, optimizer = adamw(model)
    with torch.no_grad():
        before = [
            [[score(m, s.tokens, s.response_length)[0] for m in (model, reference)] for s in step] for step in steps
        ]
    outcome = Outcome([], [], {})
    for step, step_before in zip(steps, before, strict=True):
        loss = 0
        for sequence, (old, ref) in zip(step, step_before, strict=True):
            log_probs, entropy = score(model, sequence.tokens, sequence.response_length)
            ratio, advantage = (log_probs - old).exp(), advantages[sequence.index] if advantages else sequence.reward
            policy = torch.max(-ratio * advantage, -ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH) * advantage)
            kl = (ref - log_probs).exp() - 1 - (ref - log_probs)
            total = ((policy - ENTROPY_COEF * entropy + KL_COEF * kl) * torch.tensor(sequence.loss_mask)).sum()
            if per_token:
                loss += total / sum(max(1, s.loss_mask.sum()) for s in step)
            else:
                loss += total / max(1, sequence.loss_mask.sum()) / len(step)
        optimizer.zero_grad()
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(trained, CLIP).item())
        optimizer.step()
    outcome.weights = text_weights(model)
    outcome.gradients = text_weights(model, lambda p: torch.zeros_like(p) if p.grad is None else p.grad)
    return outcome


@torch.no_grad()
def log_probs_of(folder, sequences):
    model = load_reference(folder)
    return [score(model, each.tokens, each.response_length)[0] for each in sequences]


def whitened(advantages, sequences):
    kept = torch.cat([values[each.loss_mask] for values, each in zip(advantages, sequences, strict=True)])
    return [(values - kept.mean()) / (kept.var() + 1e-8).sqrt() for values in advantages]


def mean_of_samples(per_token, sequences):
    pairs = zip(per_token, sequences, strict=True)
    return sum(values[each.loss_mask].sum() / max(1, each.mask_total) for values, each in pairs) / len(sequences)


def assert_same_update(folder, weights, expected, tolerance=2e-3, frozen=None):
    assert_same_change(text_weights(load_reference(folder)), weights, expected, tolerance, frozen)


def assert_same_change(before, weights, expected, tolerance=2e-3, frozen=None):
    """Every tensor's change must match, relative to the largest change in that tensor."""
    assert weights.keys() == expected.keys()
    for name, start in before.items():
        if name.endswith(ROUTER_BIAS) or (frozen and re.search(frozen, name)):
            assert torch.equal(weights[name].float(), start), f"{name} is frozen, but changed"
            continue
        wanted = expected[name] - start
        assert wanted.abs().max() > 0, f"{name} did not change"
        error = (weights[name].float() - start - wanted).abs().max()
        rounding = 2 * torch.finfo(torch.float32).eps * start.abs().max()
        assert error <= tolerance * wanted.abs().max() + rounding, f"{name}: {error} of {wanted.abs().max()}"
