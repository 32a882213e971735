"""The trainer's step under each --recompute-granularity, beside `full`.

    python -m benchmarks.recomputation [--model head|layers]

`head` is the model of `benchmarks.trainer_step`, whose time is mostly its 49K-token vocabulary. `layers` has the 27B's
proportions, with a head of 3% of its FLOPs. The trainers take turns, each on one thread, and are timed in CPU seconds.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

STEPS, PROMPT = 7, 64
LAYERS = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
    "vocab_size": 640,
}


def serve_steps(connection: Connection, model: Path, setting: str, tokens: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import numpy as np
    import torch.distributed as dist

    from slimecp.batch import TrainSequence
    from slimecp.config import parse_config
    from slimecp.packing import pack_rollout
    from slimecp.trainer import Trainer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    flags = ["--hf-checkpoint", str(model), "--fp32", "--actor-num-gpus-per-node", "1", "--num-rollout", "10"]
    flags += ["--recompute-granularity", setting] * (setting != "none")
    config = replace(parse_config(flags, "plan"), device="cpu")
    trainer = Trainer(config)
    sample = np.random.default_rng(0).integers(config.architecture.vocab_size, size=tokens, dtype=np.int32)
    sequence = TrainSequence(sample, np.ones(tokens - PROMPT, np.bool_), tokens - PROMPT, reward=1.0)
    while connection.recv():
        start = time.process_time()
        report = trainer.train(0, pack_rollout([sequence], config)[0])
        connection.send((time.process_time() - start, report.steps[0]["train/grad_norm"]))


def take_turns(settings: tuple[str, ...], model: Path, tokens: int) -> list[float]:
    """Each setting's best seconds, after a step to warm up. On a shared host, medians vary by a tenth between runs."""
    context, connections, processes = multiprocessing.get_context("spawn"), [], []
    for setting in settings:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve_steps, args=(theirs, model, setting, tokens)))
        processes[-1].start()
        theirs.close()
        connections.append(ours)
    rounds = [[(each.send(True), each.recv())[1] for each in connections] for _ in range(STEPS)]
    for connection, process in zip(connections, processes, strict=True):
        connection.send(False)
        process.join()
    norms = [norm for _, norm in rounds[0]]
    assert max(norms) < 1.001 * min(norms), f"the gradient norms differ: {norms}"
    return [min(seconds for seconds, _ in side[1:]) for side in zip(*rounds, strict=True)]


def main() -> None:
    from benchmarks.models import small_hybrid
    from slimecp.cli.quickstart.model import write_checkpoint

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("head", "layers"), default="layers")
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    settings = ("auto", "full", "selective", "none")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        small_hybrid(model) if args.model == "head" else write_checkpoint(model, "qwen3_5_text", LAYERS)
        seconds = dict(zip(settings, take_turns(settings, model, args.tokens), strict=True))
    for setting, own in seconds.items():
        print(f"{setting:<10}{own:6.2f} s   {seconds['full'] / own:.2f}x as fast as full")


if __name__ == "__main__":
    main()
