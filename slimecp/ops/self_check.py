"""The start-up check of a back end against the torch one.

A kernel that is right in the interpreter can still be miscompiled for some card, and training would not notice. So
every binary that will train runs here first. Widths, strides, dtypes and alignments are compiled in, and a check's
inputs must have those of the model's. No length is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from slimecp.ops.backend import relative_error, resolve_backend
from slimecp.ops.convolution import causal_conv1d
from slimecp.ops.delta_rule import gated_delta_rule
from slimecp.ops.fp8 import BLOCK, Scales, quantise
from slimecp.ops.gates import delta_gates
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.norm import gated_rms_norm
from slimecp.ops.played_ranks import PlayedRanks
from slimecp.ops.retention import causal_retention
from slimecp.ops.retention.rotation import rotate_pairs

# Of a tensor's norm. Well above rounding, and well below the effect of a lost term.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Lengths, and shared tokens. The stream fills four blocks exactly. A prefix and a suffix each cover one of them, and
# are split into spans, which brings in the merges. The interpreter gets a short pack, and so short spans.
_GPU_PACK, _CPU_PACK = ((2400, 1163, 1, 136), (0, 1100, 0, 0)), ((70, 8), (0, 6))
_CPU_SPAN = 17
_GPU_ROWS, _CPU_ROWS = 601, 17

type _Op = Callable[..., Tensor | tuple[Tensor, ...]]  # it takes its inputs, and `backend`, by name
type _Named = Mapping[str, Tensor]


class KernelCheck:
    """Its comparisons raise RuntimeError. They use no collective, and leave the global random state alone.

    Context parallelism has binaries of its own. `cp_size` says which kind to check; by default, both.
    """

    def __init__(
        self, backend: str, dtype: torch.dtype, device: torch.device | str, cp_size: int | None = None
    ) -> None:
        self.backend, self.dtype, self.device = resolve_backend(backend, device), dtype, torch.device(device)
        self.on_gpu, self.cp_size = self.device.type == "cuda", cp_size
        pack: tuple[Sequence[int], Sequence[int]] = _GPU_PACK if self.on_gpu else _CPU_PACK
        self._lengths, self._shared = pack
        self.tokens = sum(self._lengths) - sum(self._shared)  # for `compare_packed`
        self.rows = _GPU_ROWS if self.on_gpu else _CPU_ROWS  # enough for an op that takes each token by itself
        self._generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype or self.dtype)

    def compare(self, name: str, op: _Op, **inputs: Tensor) -> None:
        """The outputs, and the gradient of every input."""
        if self.backend != "torch":
            whole = _Pass(partial(op, backend="torch"), inputs)
            d_outputs = [self.normal(*out.shape, dtype=out.dtype) for out in whole.outputs]
            ours = partial(op, backend=self.backend)
            self._judge(name, lambda: _Pass(ours, inputs).results(d_outputs), whole.results(d_outputs))

    def compare_packed(self, name: str, op: _Op, tokens: _Named, weights: _Named, way_out: str = "torch") -> None:
        """For an op that also takes `layout`, and has one output. The inputs in `tokens` have a row for each token."""
        if self.backend == "torch":
            return
        layout, inputs = SequenceLayout(self._lengths, shared=self._shared), {**tokens, **weights}
        whole = _Pass(partial(op, layout=layout, backend="torch"), inputs)
        d_out, ours = self.normal(*whole.outputs[0].shape), partial(op, backend=self.backend)
        expected = whole.results([d_out])
        if self.cp_size in (None, 1):
            self._judge(name, lambda: _Pass(partial(ours, layout=layout), inputs).results([d_out]), expected, way_out)
        if self.cp_size != 1:
            on_two_ranks = partial(self._on_two_ranks, ours, tokens, weights, d_out)
            self._judge(f"{name} under context parallelism", on_two_ranks, expected, way_out)

    def compare_quantiser(self, kind: Scales) -> None:
        """Bit for bit, with a block of zeros and one whose small values fall below FP8's normal range."""
        matrix = self.normal(2 * BLOCK, 2 * BLOCK)
        matrix[:BLOCK, :BLOCK], matrix[-1, -1] = 0, 3e4

        def results(backend: str) -> _Named:
            codes, scales = quantise(matrix, kind, backend)
            return {"the codes": codes.view(torch.uint8).float(), "the scales": scales}

        if self.backend != "torch":
            self._judge("FP8 quantiser", partial(results, self.backend), results("torch"), exact=True)

    def _on_two_ranks(self, op: _Op, tokens: _Named, weights: _Named, d_out: Tensor) -> _Named:
        ranks = PlayedRanks(self._lengths, self._shared)
        layouts = ranks.layouts
        for layout in () if self.on_gpu else layouts:
            layout.span_limit = _CPU_SPAN

        def forward(rank: int) -> _Pass:
            own = {name: _laid_out_as(x, layouts[rank].own_blocks(x)) for name, x in tokens.items()}
            return _Pass(partial(op, layout=layouts[rank]), {**own, **weights})

        def joined(key: str, first: Tensor, second: Tensor) -> Tensor:
            if key in map(_gradient_of, weights):
                return first.float() + second
            return torch.cat(layouts[0].stream_blocks(torch.cat([first, second])))

        passes = ranks.run(forward)
        first, second = ranks.run(lambda rank: passes[rank].results([layouts[rank].own_blocks(d_out)]))
        return {key: joined(key, first[key], second[key]) for key in first}

    def _judge(
        self, name: str, run: Callable[[], _Named], expected: _Named, way_out: str = "torch", exact: bool = False
    ) -> None:
        place = torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"
        subject = f"The {self.backend} back end's {name} ({self.dtype}, on {place})"
        advice = f"Use --gdn-backend {way_out}, or another Triton version."
        tolerance = 0 if exact else _TOLERANCES[self.dtype]
        try:
            found = run()
        except Exception as error:
            raise RuntimeError(f"{subject} does not run: {error}\n{advice}") from error
        errors = {key: relative_error(found[key], expected[key]) for key in expected}
        if wrong := [f"{key} by {error:.1e}" for key, error in errors.items() if not error <= tolerance]:
            raise RuntimeError(
                f"{subject} differs from the torch back end: {', '.join(wrong)}, where {tolerance:.0e} is allowed. "
                f"{advice}"
            )


class _Pass:
    """Making one runs forward."""

    def __init__(self, op: _Op, inputs: _Named) -> None:
        self._leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        with torch.enable_grad():
            outputs = op(**self._leaves)
        self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)

    def results(self, d_outputs: list[Tensor]) -> dict[str, Tensor]:
        """Runs backward."""
        gradients = torch.autograd.grad(self.outputs, list(self._leaves.values()), d_outputs)
        names = [*("the output", "the second output")[: len(self.outputs)], *map(_gradient_of, self._leaves)]
        return {name: x.detach() for name, x in zip(names, (*self.outputs, *gradients), strict=True)}


def _gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _laid_out_as(model: Tensor, rows: Tensor) -> Tensor:
    """A copy of `rows`, with the strides and alignment of `model`."""
    memory = model.new_empty(model.storage_offset() + len(rows) * model.stride(0))
    return memory.as_strided(rows.shape, model.stride(), model.storage_offset()).copy_(rows)


def check_backend(
    backend: str,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    dtype: torch.dtype,
    device: torch.device | str,
    cp_size: int | None = None,
) -> None:
    """Raise RuntimeError unless the ops of a GDN layer match torch's, for one rank's head shapes."""
    check = KernelCheck(backend, dtype, device, cp_size)
    if check.backend == "torch":
        return
    if not check.on_gpu:
        key_heads, value_heads = 1, value_heads // key_heads
    normal, wide, rows = check.normal, partial(check.normal, dtype=torch.float32), check.rows
    heads = f"for {key_heads}/{value_heads} heads of {key_dim}/{value_dim}"
    sizes = [key_heads * key_dim, key_heads * key_dim, value_heads * value_dim]
    widths = [sum(sizes), sizes[2], value_heads, value_heads]
    x, gate, b, a = normal(check.tokens, sum(widths)).split(widths, dim=1)
    q, k, v = _heads_of(normal(check.tokens, sum(sizes)), sizes, [key_heads, key_heads, value_heads])
    # Slow decay and weak writes, because a state that is soon forgotten can be lost unnoticed.
    inputs = {"q": q, "k": k, "v": v, "g": -0.004 * a.float().sigmoid(), "beta": (2 * b - 3).sigmoid()}
    way_out = f"{'triton' if check.backend == 'fla' else 'fla'} or torch"
    check.compare_packed(f"delta rule {heads}", gated_delta_rule, inputs, {}, way_out)
    check.compare_packed(f"convolution {heads}", causal_conv1d, {"x": x}, {"weight": normal(sum(sizes), conv_width)})
    weights = {"log_rates": wide(value_heads), "step_bias": normal(value_heads)}
    check.compare(f"decay and write gates {heads}", delta_gates, b=b[:rows], a=a[:rows], **weights)
    _check_gated_norm(check, heads, gate.unflatten(1, (value_heads, -1)))


def check_retention_backend(
    backend: str,
    heads: int,
    key_dim: int,
    value_dim: int,
    dtype: torch.dtype,
    device: torch.device | str,
    cp_size: int | None = None,
) -> None:
    """As `check_backend`, for the ops of a retention layer."""
    check = KernelCheck(backend, dtype, device, cp_size)
    if check.backend == "torch":
        return
    normal, wide, rows = check.normal, partial(check.normal, dtype=torch.float32), check.rows
    heads = heads if check.on_gpu else 1
    shape = f"for {heads} heads of {key_dim}/{value_dim}"
    widths = [heads * key_dim, heads * key_dim, heads * value_dim, heads * value_dim]
    q, k, v, gate = _heads_of(normal(check.tokens, sum(widths)), widths, [heads] * 4)
    retention = partial(causal_retention, log_decay=-0.004 * wide(heads).sigmoid())
    check.compare_packed(f"retention {shape}", retention, {"q": normal(*q.shape), "k": normal(*k.shape), "v": v}, {})
    angles = wide(rows, key_dim // 2)
    for x, scale in (q, wide(rows, heads)), (k, wide(1, 1)):
        rotation = partial(rotate_pairs, cos=angles.cos(), sin=angles.sin(), scale=scale)
        check.compare(f"rotation {shape}", rotation, x=x[:rows])
    _check_gated_norm(check, shape, gate)


def _heads_of(fused: Tensor, widths: list[int], heads: list[int]) -> Iterator[Tensor]:
    return (part.unflatten(1, (count, -1)) for part, count in zip(fused.split(widths, dim=1), heads, strict=True))


def _check_gated_norm(check: KernelCheck, heads: str, gate: Tensor) -> None:
    gate, weight = gate[: check.rows], check.normal(gate.shape[2], dtype=torch.float32)
    norm = partial(gated_rms_norm, eps=1e-6)
    check.compare(f"gated norm {heads}", norm, x=check.normal(*gate.shape), gate=gate, weight=weight)
