"""KDA against its float64 recurrence, and its kernels against the cards' limits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from harness.ops.bounds import checking_bounds
from harness.ops.cases import random_pack
from harness.ops.compiler import SHARED_BYTES, TENSOR_MEMORY_COLUMNS, compiling, one_rank_of
from harness.ops.fla_stand_in import import_fla
from harness.ops.kimi import FLA, HEADS_AT_TP2, OURS, interpreted_launches, kimi_case, training_pass
from harness.ranks import run_ranks
from slimecp import ops
from slimecp.cpu import sglang_kimi
from tests.ops.test_bfloat16 import U
from tests.ops.test_compile import TENSOR_CORES

MAX_SPILLED_BYTES = {80: 768, 90: 160, 100: 256}  # the gradients kernel spills about 136 on sm_90


def random_case(seed, heads):
    """Odd seeds share prefixes."""
    random = np.random.default_rng(seed)
    lengths, shared = random_pack(random, shares=seed % 2)
    rates = 1e-3, float(random.choice([0.01, 1, 1000]))
    case = kimi_case(lengths, heads, *map(int, random.choice([5, 16, 24], 2)), rates, seed)
    return replace(case, shared=shared)


@pytest.mark.parametrize("cp", [1, 2, 3, 4, 8])
def test_random_packs_match_the_recurrence(cp):
    runs = [(random_case(100 * cp + n, 1 + n % 3), "torch") for n in range(6)]
    runs.append((random_case(100 * cp + 1 - cp % 2, 2 if cp == 1 else 1), "triton"))
    runs.append((kimi_case([2, 1], heads=1), "triton" if cp == 3 else "torch"))  # ranks hold only padding

    def run():
        with checking_bounds():
            return [case.run(name, dist.group.WORLD, balanced=cp > 2, padding=3.0) for case, name in runs]

    for (case, _), results in zip(runs, run_ranks(cp, run)[-1], strict=True):
        case.check(results)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_any_decay_in_any_channel(backend):
    """Log-decays run from -1e-30 to -1e9, and side by side: a token may wipe one channel and leave the next alone."""
    case = kimi_case([70], 3, key_dim=40, rates=(1e-6, 1e7))
    case.tokens["a"] *= 20
    case.check(case.run(backend), 1e-5)


def test_bfloat16_lies_within_its_roundings_head_by_head():
    """The last head forgets nearly all at each token. Its decay's gradient must not drown in the others' rounding."""
    case = replace(kimi_case([100, 150], 2, 32, 32, rates=(1e-3, 60)), shared=[0, 70]).to(torch.bfloat16)
    results = run_ranks(2, lambda: case.run("triton", dist.group.WORLD))[0]
    roundings = len(("decayed keys", "state", "residual", "inverse", "errors", "scores", "result"))
    for name, expected in case.expected.items():
        axes = -1 if name in case.weights else [axis for axis in range(expected.ndim) if axis != 1]
        error, size = (x.norm(dim=axes) for x in (results[name] - expected, expected))
        # Each rank rounds its share of a weight's gradient, and their sum is rounded again.
        assert (error / size).max() <= math.sqrt((roundings + 2 * (name in case.weights)) / 3) * U, (name, error / size)


def test_the_start_up_check_notices_a_lost_state(monkeypatch):
    from slimecp.ops.kimi_delta.triton_scan import TritonKimi

    arguments = "triton", 1, 16, 4, torch.bfloat16, "cpu", 2
    ops.check_kimi_backend(*arguments)
    outputs = TritonKimi.outputs
    monkeypatch.setattr(TritonKimi, "outputs", lambda self, own, others: outputs(self, own, torch.zeros_like(others)))
    with pytest.raises(RuntimeError, match=r"Kimi delta rule .* differs"):
        ops.check_kimi_backend(*arguments)


def test_a_cpu_engines_scan_continues_each_request():
    case = kimi_case([9, 4])
    named = {"A_log": case.weights["log_rates"], "dt_bias": case.weights["step_bias"].flatten(), "lower_bound": None}
    named |= {"ssm_states": torch.zeros(3, 2, 24, 16), "cache_indices": torch.tensor([2, 0])}
    for rows, bounds in ([*range(8), 9, 10, 11], [0, 8, 11]), ([8, 12], [0, 1, 2]):
        tokens = {name: x[None, rows] for name, x in case.tokens.items()}
        out = sglang_kimi.scan(**tokens, **named, query_start_loc=torch.tensor(bounds))
        torch.testing.assert_close(out[0], case.expected["out"][rows].float())


def test_bad_arguments():
    case = kimi_case([4])
    inputs, layout = case.tokens | case.weights, ops.SequenceLayout([4])
    for change, message in [
        ({"a": inputs["b"]}, r"a \[4, 2\]"),
        ({"step_bias": torch.zeros(32)}, r"step_bias \[32\]"),
        ({"v": inputs["v"].half()}, "share a dtype"),
        ({"v": torch.zeros(4, 2, 256)}, "heads of up to 128"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.kimi_delta_rule(**inputs | change, layout=layout, backend="triton")


@pytest.mark.slow
def test_launches_and_bytes_beside_fla():
    def run():
        import_fla()
        return [interpreted_launches(kernel, None, 64, 1) for kernel in (OURS, FLA)]

    [(ours, theirs)] = run_ranks(1, run)
    assert len(ours) < len(theirs)
    assert sum(x.bytes for x in ours) < sum(x.bytes for x in theirs)


@pytest.mark.slow
@pytest.mark.parametrize("card", [80, 90, 100])
def test_kimi_linears_kernels_compile(card):
    with one_rank_of(8, rank=3) as group, compiling(card) as launches:
        training_pass(OURS, group, 16384, HEADS_AT_TP2, "meta")()
    kernels = "kimi_prepare scan_fwd scan_bwd kimi_gradients"
    assert {x.name for x in launches} - {"merge_kernel"} == {f"{name}_kernel" for name in kernels.split()}
    for x in launches:
        assert x.shared_bytes <= SHARED_BYTES[card], x
        assert x.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, x
        assert x.stack_bytes <= MAX_SPILLED_BYTES[card] and x.scalar_products == 0, x
        assert not x.products or x.name == "merge_kernel" or TENSOR_CORES[card] in x.binary.asm["ptx"], x
