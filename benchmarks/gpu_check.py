"""Times the scans beside FLA and FlashQLA, and reports that together with the results of tests/gpu.

scripts/gpu-check.sh runs it. On a CPU it uses toy sizes in the interpreter, and its times mean nothing.
"""

import argparse
import json
import os
import statistics
import time
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.nn.functional as F
import triton

from benchmarks.tables import table
from harness.ops import kimi, selective
from slimecp.ops import SequenceLayout, gated_delta_rule, kimi_delta_rule, selective_scan

FORMAT_VERSION = 1
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HEADS, DIM, TOKENS, REPEATS = ([(4, 12), (16, 48)], 128, [16384, 131072], 20) if ON_GPU else ([(1, 1)], 16, [64], 1)
PACK = (0.37, 0.26, 0.18, 0.11, 0.05, 0.02) if ON_GPU else (0.7,)  # shares of the tokens; one more sample has the rest
PEERS = {"FLA": "fla.ops.gated_delta_rule", "FlashQLA": "flash_qla"}


@dataclass
class Timing:
    kernel: str
    heads: str
    tokens: int
    samples: int
    forward_ms: float | None = None
    total_ms: float | None = None  # forward plus backward
    peak_mib: float | None = None  # beyond the inputs
    note: str = ""


def slimecp_kernel(lengths):
    layout = SequenceLayout(lengths)
    return lambda *inputs: gated_delta_rule(*inputs, layout, "triton")


def peer_kernel(module, lengths):
    function = import_module(module).chunk_gated_delta_rule
    edges = torch.tensor([0, *lengths], device=DEVICE).cumsum(0) if len(lengths) > 1 else None

    def run(*inputs):
        named = {name: x.unsqueeze(0) for name, x in zip(("q", "k", "v", "g", "beta"), inputs, strict=True)}
        return function(**named, use_qk_l2norm_in_kernel=True, cu_seqlens=edges)[0].squeeze(0)

    return run


def milliseconds(step):
    """The median of five batches of calls, which are queued without waiting, as in training."""

    def batch():
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            step()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - start) * 1e3 / REPEATS

    return statistics.median(batch() for _ in range(5 if ON_GPU else 1))


def measure(timing, kernel, inputs, d_out):
    def both():
        torch.autograd.grad(kernel(*inputs), inputs, d_out)

    both()  # compiles and tunes
    timing.forward_ms, timing.total_ms = milliseconds(lambda: kernel(*inputs)), milliseconds(both)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        both()
        timing.peak_mib = (torch.cuda.max_memory_allocated() - before) / 2**20


def measure_peer(timing, ours, deadline, make_kernel, inputs, d_out):
    try:
        if not ON_GPU:
            raise RuntimeError("needs a GPU")
        if time.monotonic() > deadline:
            raise TimeoutError("no time left")
        measure(timing, make_kernel(), inputs, d_out)
        timing.note = f"slimecp is {timing.total_ms / ours.total_ms:.2f}x as fast"
    except Exception as error:  # a peer that is missing, or refuses this card, must not cost the other figures
        timing.note = f"not run: {error}".splitlines()[0][:160]
    return timing


def time_shape(key_heads, value_heads, tokens, deadline):
    q, k, v, d_out = (
        torch.randn(tokens, heads, DIM, dtype=torch.bfloat16, device=DEVICE)
        for heads in (key_heads, key_heads, value_heads, value_heads)
    )
    # Heads range from short memories to nearly none lost, as in a trained model.
    rates = torch.logspace(-4, 0, value_heads, device=DEVICE)
    g = -rates * F.softplus(torch.randn(tokens, value_heads, device=DEVICE))
    inputs = [x.requires_grad_() for x in (q, k, v, g, torch.rand_like(g))]
    packed = [int(share * tokens) for share in PACK]
    for lengths in ([tokens], [*packed, tokens - sum(packed)]):
        ours = Timing("slimecp", f"{key_heads}/{value_heads}", tokens, len(lengths))
        measure(ours, slimecp_kernel(lengths), inputs, d_out)
        yield ours
        for name, module in PEERS.items():
            timing = Timing(name, ours.heads, tokens, len(lengths))
            yield measure_peer(timing, ours, deadline, partial(peer_kernel, module, lengths), inputs, d_out)


def time_selective_scan(tokens, deadline):
    """Mamba-2's, beside FLA's simple GLA with the passes in torch that it needs, and beside that kernel alone."""
    shape = selective.NANO_AT_TP2 if ON_GPU else {"groups": 1, "heads": 1, "key_dim": DIM, "value_dim": DIM}
    case = selective.selective_case([1], **shape, rates=(1e-3, 10)).to(torch.bfloat16, DEVICE)
    *per_token, d_out = (x.new_empty(tokens, *x.shape[1:]).normal_() for x in (*case.tokens.values(), case.d_out))
    inputs = [x.requires_grad_() for x in (*per_token, *case.weights.values())]
    ours = Timing("slimecp, Mamba-2", f"{shape['groups']}/{shape['heads']}", tokens, 1)
    measure(ours, partial(selective_scan, layout=SequenceLayout([tokens]), backend="triton"), inputs, d_out)
    yield ours
    ready = [x.detach().requires_grad_() for x in selective.fla_inputs(*inputs[:-1])]
    for name, kernel, given in ("as Mamba-2", selective.fla_scan, inputs), ("alone", selective.simple_gla, ready):
        timing = Timing(f"FLA's simple GLA, {name}", ours.heads, tokens, 1)
        yield measure_peer(timing, ours, deadline, lambda kernel=kernel: kernel, given, d_out)


def time_kda(tokens, deadline):
    heads = kimi.HEADS_AT_TP2 if ON_GPU else 1
    inputs, d_out = kimi.layer_inputs(tokens, heads, DIM, DEVICE)
    for x in *inputs, d_out:
        x.detach().normal_()
    ours = Timing("slimecp, KDA", f"{heads}/{heads}", tokens, 1)
    measure(ours, partial(kimi_delta_rule, layout=SequenceLayout([tokens]), backend="triton"), inputs, d_out)
    yield ours
    yield measure_peer(Timing("FLA's KDA", ours.heads, tokens, 1), ours, deadline, lambda: kimi.fla_scan, inputs, d_out)


def read_checks(path):
    checks = []
    for case in ElementTree.parse(path).iter("testcase"):
        outcome = next((x for x in case if x.tag in ("failure", "error", "skipped")), None)
        details = [f"{x.get('name')} {x.get('value')}" for x in case.iter("property")]
        if outcome is not None:
            details.append(outcome.get("message", "").partition("\n")[0][:160])
        result = "passed" if outcome is None else outcome.tag
        checks.append({"check": case.get("name"), "result": result, "details": ", ".join(details)})
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds checks.xml, and receives results.json and results.md")
    parser.add_argument("--peer-seconds", type=float, default=600, help="no peer starts later than this")
    args = parser.parse_args()
    os.environ["FLA_FLASH_QLA"] = "0"  # or FLA would hand its work to FlashQLA
    device = torch.cuda.get_device_name() if ON_GPU else "CPU (toy sizes in the interpreter: the times mean nothing)"
    checks, timings = read_checks(args.folder / "checks.xml"), []
    report = {"format_version": FORMAT_VERSION, "device": device, "torch": torch.__version__}
    report |= {"triton": triton.__version__, "checks": checks, "timings": timings}
    deadline = time.monotonic() + args.peer_seconds
    try:
        for heads in HEADS:
            for tokens in TOKENS:
                timings.extend(map(asdict, time_shape(*heads, tokens, deadline)))
        for tokens in TOKENS:
            timings.extend(map(asdict, time_selective_scan(tokens, deadline)))
            timings.extend(map(asdict, time_kda(tokens, deadline)))
    finally:
        title = f"{device}, torch {torch.__version__}, Triton {triton.__version__}\n"
        text = "\n".join([title, *(table(rows) for rows in (checks, timings) if rows)])
        (args.folder / "results.json").write_text(json.dumps(report, indent=1) + "\n")
        (args.folder / "results.md").write_text(text)
        print(text)


if __name__ == "__main__":
    main()
