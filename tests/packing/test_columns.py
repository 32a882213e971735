"""Per-token columns, from a sample to a rank's share of a micro-batch."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from harness.ranks import run_ranks
from harness.training import random_sequences, trainer_config
from slimecp.batch import ROLLOUT_LOG_PROBS, ROUTED_EXPERTS, TEACHER_LOG_PROBS, TrainSequence
from slimecp.blocks import Moe
from slimecp.errors import JobError
from slimecp.losses.responses import Response
from slimecp.ops import SequenceLayout
from slimecp.packing import pack_rollout, to_sequences
from slimecp.sample import Sample
from slimecp.trainer.inputs import local_column, local_inputs


def test_the_engines_log_probs_are_both_a_field_and_a_column():
    tokens, mask, values = np.arange(3, dtype=np.int32), np.ones(2, bool), np.float32([-1, -2])
    released = TrainSequence(tokens, mask, 2, 0.0, 0.0, values, False, 4)
    assert released.column(ROLLOUT_LOG_PROBS) is values
    by_name = TrainSequence(tokens, mask, 2).with_columns({ROLLOUT_LOG_PROBS: values})
    assert by_name.rollout_log_probs is values
    assert replace(by_name, rollout_log_probs=None).column(ROLLOUT_LOG_PROBS) is None
    with pytest.raises(ValueError, match="the column odd has 1 rows"):
        released.with_columns({"odd": values[:1]})


def test_unknown_columns_are_packed_and_cut_like_the_tokens(checkpoint):
    sequences = [
        each.with_columns({"pairs": np.stack([each.tokens] * 2, 1), "tail": each.tokens[each.prompt_length :] + 1})
        for each in random_sequences()
    ]
    ((step,),) = pickle.loads(pickle.dumps(pack_rollout(sequences, trainer_config(checkpoint("llama")))))

    def on_rank():
        covered = 0
        for batch in step.micro_batches:
            responses = [Response.of(each) for each in batch.sequences]
            layout = SequenceLayout(batch.lengths, dist.group.WORLD, balanced=True)
            tokens = local_inputs(responses, layout, torch.device("cpu")).tokens
            assert local_column(responses, "pairs", layout).tolist() == torch.stack([tokens] * 2, 1).tolist()
            tail = local_column(responses, "tail", layout)
            assert tail[tail > 0].tolist() == (tokens[tail > 0] + 1).tolist()
            assert local_column(responses, "absent", layout) is None
            covered += int(tail.count_nonzero())
        return covered

    assert sum(run_ranks(2, on_rank)) == sum(each.response_length for each in sequences)


@pytest.mark.parametrize("kind", [np.ndarray.tolist, np.asarray, torch.tensor])
def test_a_samples_values_become_compact_arrays(checkpoint, kind):
    config = trainer_config(checkpoint("qwen3_5_moe"), "--use-rollout-routing-replay")
    shape = config.architecture
    routed = np.random.default_rng(0).integers(
        shape.find(Moe).shape.experts, size=(3, shape.layers, shape.find(Moe).shape.top_k)
    )
    sample = Sample(tokens=[5, 6, 7, 8], response_length=2, reward=0, index=7)
    sample.teacher_log_probs, sample.rollout_routed_experts = kind(np.array([-0.5, -2])), kind(routed)
    (sequence,) = to_sequences([sample], config)
    teacher, experts = sequence.column(TEACHER_LOG_PROBS), sequence.column(ROUTED_EXPERTS)
    assert (teacher.dtype, teacher.tolist()) == (np.float32, [-0.5, -2])
    assert (experts.dtype, len(experts), experts[:-1].tolist()) == (np.uint8, 4, routed.tolist())
    for bad, message in [
        (routed[1:], "has the shape"),
        (routed[:, 1:], "has the shape"),
        (routed[:0], "is missing"),
        (routed + shape.find(Moe).shape.experts, "must hold whole numbers"),
        (routed * np.array([1, 1, 0, 1])[:, None], r"is all zero in the layers \[2\]"),
    ]:
        sample.rollout_routed_experts = kind(bad)
        with pytest.raises(JobError, match=f"sample 7: rollout_routed_experts {message}"):
            to_sequences([sample], config)
