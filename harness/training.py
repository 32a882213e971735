"""Drives `Trainer` on forked ranks, without Ray."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from slimecp.batch import TrainSequence
from slimecp.config import parse_config
from slimecp.packing import pack_rollout

# A long prompt with one response token, lengths around the chunk size, and samples shorter than the convolution.
SHAPES = [(5, 60), (70, 1), (1, 1), (3, 30), (1, 2), (33, 97), (9, 20), (2, 62)]
SMALL_PACKS = ("--use-dynamic-batch-size", "--max-tokens-per-gpu", 100)


def layout_flags(tp=1, pp=1, cp=1, dp=1, ep=1, sp=False):
    return [
        *("--actor-num-gpus-per-node", tp * pp * cp * dp, "--tensor-model-parallel-size", tp),
        *("--pipeline-model-parallel-size", pp, "--context-parallel-size", cp, "--expert-model-parallel-size", ep),
        *(["--sequence-parallel"] if sp else []),
    ]


def trainer_config(folder, *flags, reference=None, batch=8, steps=1, batching=SMALL_PACKS):
    words = [
        *("--hf-checkpoint", folder, "--actor-num-gpus-per-node", 1, "--num-rollout", 10),
        *("--rollout-batch-size", batch * steps, "--global-batch-size", batch),
        *batching,
        *(() if "--bf16" in flags else ("--fp32",)),
        *flags,
    ]
    config = parse_config([str(word) for word in words], purpose="plan")
    checkpoint = replace(config.checkpoint, ref_dir=reference and Path(reference))
    teacher = config.distillation.opd_teacher_load
    distillation = replace(config.distillation, teacher_dir=teacher and Path(teacher))
    return replace(config, device="cpu", checkpoint=checkpoint, distillation=distillation)


def random_sequences(seed=0, shapes=SHAPES, vocab_size=256):
    """With holes in the masks, and one sample that is masked entirely."""
    random = np.random.default_rng(seed)
    sequences = []
    for index, (prompt, response) in enumerate(shapes):
        mask = (random.random(response) < 0.8) | (response < 3) if index != 6 else np.zeros(response, bool)
        tokens = random.integers(vocab_size, size=prompt + response, dtype=np.int32)
        sequences.append(TrainSequence(tokens, mask, int(mask.sum()), reward=float(random.normal()), index=index))
    return sequences


def grouped_sequences(groups, seed=0, scored_prefix=0, first=0, vocab_size=256):
    """Each group is a prefix's length and its suffixes' lengths. Groups and suffixes part at their first token."""
    random = np.random.default_rng(seed)
    sequences = []
    for number, (length, suffixes) in enumerate(groups):
        prefix = random.integers(vocab_size, size=length)
        prefix[0] = number
        for branch, extra in enumerate(suffixes):
            suffix = random.integers(vocab_size, size=extra)
            suffix[:1] = branch
            mask = random.random(extra + min(scored_prefix, length - 1)) < 0.8
            tokens, index = np.concatenate([prefix, suffix], dtype=np.int32), first + len(sequences)
            sequences.append(TrainSequence(tokens, mask, int(mask.sum()), reward=float(random.normal()), index=index))
    return sequences


def sample_fields(sequence, **more):
    """The sequence as a sample, for `harness.plugins.replay`."""
    return {
        "index": sequence.index,
        "tokens": sequence.tokens.tolist(),
        "response_length": sequence.response_length,
        "loss_mask": sequence.loss_mask.astype(int).tolist(),
        **more,
    }


def train_rollout(trainer, config, sequences, rollout_id=0):
    return trainer.train(rollout_id, pack_rollout(sequences, config)[trainer.data_parallel_rank])
