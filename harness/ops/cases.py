"""Random inputs for each op, and the comparison of its output and gradients with the definition's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise

import torch
import torch.distributed as dist

from harness.ops import definitions
from slimecp import ops


@dataclass
class Case:
    lengths: list[int]
    tokens: dict[str, torch.Tensor]  # inputs with one row per token
    d_out: torch.Tensor
    definition: Callable
    op: Callable  # (*tokens, *weights, layout, backend)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    shared: Sequence[int] = ()  # per sample, the tokens that are those of the one before it

    def to(self, dtype, device="cpu"):
        def cast(tensors):
            return {name: x.to(device, torch.float32 if name == "g" else dtype) for name, x in tensors.items()}

        return replace(self, tokens=cast(self.tokens), weights=cast(self.weights), d_out=self.d_out.to(device, dtype))

    @cached_property
    def expected(self):
        tokens, weights = ([x.double().requires_grad_() for x in xs.values()] for xs in (self.tokens, self.weights))
        samples = zip(*(x[self.sources].split(self.lengths) for x in tokens), strict=True)
        out = torch.cat([self.definition(*sample, *weights) for sample in samples if len(sample[0])])
        grads = torch.autograd.grad(out, tokens + weights, self.d_out.double())
        grads = [*(grad[self.sources] for grad in grads[: len(tokens)]), *grads[len(tokens) :]]
        return dict(zip(["out", *self.tokens, *self.weights], [out.detach(), *grads], strict=True))

    @cached_property
    def sources(self):
        """For each token, the row of the inputs that stands for it."""
        rows = torch.arange(sum(self.lengths))
        for (previous, sample), common in zip(pairwise(rows.split(self.lengths)), self.shared[1:], strict=False):
            sample[:common] = previous[:common]
        return rows

    def run(self, backend, group=None, *, padding=0.0, **options):
        """The op's output and gradients for the whole pack, with `padding` in the inputs' padded rows."""
        layout = ops.SequenceLayout(self.lengths, group, shared=self.shared, **options)
        tokens = [layout.shard(x) for x in self.tokens.values()]
        for x in tokens:
            x[layout.token_index(x.device) >= layout.total_tokens] = padding
            x.requires_grad_()
        weights = [x.clone().requires_grad_() for x in self.weights.values()]
        out = self.op(*map(fused_view, tokens), *weights, layout, backend)
        d_out = torch.zeros_like(self.d_out).index_add_(0, self.sources.to(out.device), self.d_out)
        out.backward(layout.shard(d_out))
        if group is not None:
            for weight in weights:
                dist.all_reduce(weight.grad, group=group)
        results = [*map(layout.gather, [out.detach(), *(x.grad for x in tokens)]), *(x.grad for x in weights)]
        return dict(zip(["out", *self.tokens, *self.weights], results, strict=True))

    def errors(self, results):
        """Per tensor, the largest difference as a share of the largest expected value, unless that is nil."""
        errors = {}
        for name, want in self.expected.items():
            scale = float(want.abs().max())
            errors[name] = float((results[name].to(want.device) - want).abs().max()) / (scale if scale > 1e-9 else 1)
        return errors

    def check(self, results, tolerance=2e-4):
        errors = self.errors(results)
        assert all(error <= tolerance for error in errors.values()), f"lengths {self.lengths}: {errors}"


def fused_view(x):
    """The same values as a slice of a wider projection, with NaN on both sides."""
    flat = x.flatten(1)
    margin = flat.new_full((len(x), 16), torch.nan)
    return torch.cat([margin, flat, margin], dim=1)[:, 16:-16].view(x.shape)


def random_pack(random, shares):
    """Lengths and shared tokens, of samples that are empty, end near a chunk's edge or cross several ranks."""
    lengths, shared = [0], [0]
    for own in random.permutation([*random.choice([0, 1, 2, 9, 63, 64, 65], 3), random.integers(130, 260)]):
        shared.append(int(random.choice([0, shared[-1], lengths[-1], lengths[-1] // 2])) * shares)
        lengths.append(shared[-1] + int(own))
    return lengths, shared


def _normal(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


def delta_rule_case(lengths, key_heads=1, value_heads=2, key_dim=16, value_dim=16, log_decay=-0.01, seed=0):
    """Decay is slow and writes are weak by default, because a state that is soon forgotten can be lost unnoticed."""
    normal, total = _normal(seed), sum(lengths)
    tokens = {
        "q": normal(total, key_heads, key_dim),
        "k": normal(total, key_heads, key_dim),
        "v": normal(total, value_heads, value_dim),
        "g": log_decay * 2 * normal(total, value_heads).sigmoid(),
        "beta": (2 * normal(total, value_heads) - 2).sigmoid(),
    }
    return Case(lengths, tokens, normal(total, value_heads, value_dim), definitions.delta_rule, ops.gated_delta_rule)


def retention_case(lengths, heads=2, key_dim=16, value_dim=24, seed=0):
    """The first head forgets within a chunk, and the others hardly at all."""
    normal, total = _normal(seed), sum(lengths)
    tokens = {name: normal(total, heads, dim) for name, dim in (("q", key_dim), ("k", key_dim), ("v", value_dim))}
    log_decay = -torch.logspace(-3, -1, heads).flip(0)

    def op(q, k, v, layout, backend):
        return ops.causal_retention(q, k, v, log_decay.to(v.device, non_blocking=True), layout, backend)

    definition = partial(definitions.retention, log_decay=log_decay)
    return Case(lengths, tokens, normal(total, heads, value_dim), definition, op)


def convolution_case(lengths, channels=24, width=4, seed=0, bias=False):
    normal, total = _normal(seed), sum(lengths)
    tokens, weights = {"x": normal(total, channels)}, {"weight": normal(channels, width) / 2}
    d_out, op = normal(total, channels), _biased_convolution if bias else ops.causal_conv1d
    return Case(
        lengths, tokens, d_out, definitions.convolution, op, weights | ({"bias": normal(channels)} if bias else {})
    )


def attention_case(lengths, heads=4, kv_heads=2, dim=16, seed=0, value_dim=None, scale=None):
    normal, total, value_dim = _normal(seed), sum(lengths), value_dim or dim
    tokens = {
        "q": normal(total, heads, dim),
        "k": normal(total, kv_heads, dim),
        "v": normal(total, kv_heads, value_dim),
    }
    definition, op = (partial(function, scale=scale) for function in (definitions.attention, _attention))
    return Case(lengths, tokens, normal(total, heads, value_dim), definition, op)


def norm_case(lengths, heads=3, dim=24, seed=0, activation="silu"):
    normal, total = _normal(seed), sum(lengths)
    tokens = {"x": normal(total, heads, dim), "gate": normal(total, heads, dim)}
    definition, op = (partial(function, activation=activation) for function in (definitions.gated_norm, _norm))
    return Case(lengths, tokens, normal(total, heads, dim), definition, op, {"weight": normal(dim)})


def _biased_convolution(x, weight, bias, layout, backend):
    return ops.causal_conv1d(x, weight, layout, backend, bias)


def _attention(q, k, v, layout, backend, scale):
    return ops.causal_attention(q, k, v, layout, scale)


def _norm(x, gate, weight, layout, backend, activation):
    return ops.gated_rms_norm(x, gate, weight, 1e-6, backend, activation)
