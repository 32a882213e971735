"""A user's own loss, written as for slime, against transformers."""

import pytest
import torch

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import grouped_sequences, layout_flags, trainer_config
from slimecp.errors import JobError
from slimecp.packing import pack_rollout
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.trainer import Trainer

SEQUENCES = grouped_sequences([(30, [9, 4]), (12, [20, 3])] * 2, scored_prefix=2)
FLAGS = [*oracle.FLAGS[: oracle.FLAGS.index("--entropy-coef")], "--loss-type", "custom_loss", "--share-prefixes", "on"]


def with_entropy(args, batch, logits, sum_of_sample_mean):
    from slime.backends.megatron_utils.loss import get_log_probs_and_entropy

    from rollout import sapo

    assert isinstance(logits, torch.Tensor) and logits.dtype == torch.float32
    samples = {key: batch[key] for key in ("unconcat_tokens", "total_lengths", "response_lengths")}
    empty, scores = get_log_probs_and_entropy(
        logits.float(), args=args, with_entropy=True, max_seq_lens=None, **samples
    )
    assert not empty.numel()
    loss, metrics = sapo.loss(args, batch, logits, sum_of_sample_mean)
    return loss - 0.1 * sum_of_sample_mean(torch.cat(scores["entropy"])), metrics


def touching(args, batch, logits, sum_of_sample_mean):
    return with_entropy(args, batch, logits + 1, sum_of_sample_mean)


def update(folder, hook, **layout):
    path = "--custom-loss-function-path", f"{__name__}.{hook}"
    config = trainer_config(folder, *FLAGS, *path, *layout_flags(**layout), batch=4, steps=2)

    def work():
        trainer, steps = Trainer(config, load_trainer_hooks(config)), pack_rollout(SEQUENCES, config)[0]
        assert any(any(batch.shared) for batch in steps[0].micro_batches)
        trainer.train(0, steps)
        return dict(trainer.named_weights())

    return run_ranks(config.world_size, work)[0]


@pytest.fixture(scope="module")
def expected(checkpoint):
    """Two steps, so that the second has ratios other than 1."""
    model, old = load_reference(checkpoint("qwen3_5")), oracle.log_probs_of(checkpoint("qwen3_5"), SEQUENCES)
    trained, optimizer = oracle.adamw(model)
    for step in (SEQUENCES[:4], SEQUENCES[4:]):
        losses = []
        for each in step:
            log_probs, entropy = oracle.score(model, each.tokens, each.response_length)
            tau, ratio = 1.0 if each.reward > 0 else 1.05, (log_probs - old[each.index]).exp()
            losses.append(-4 / tau * each.reward / (1 + (-tau * (ratio - 1)).exp()) - 0.1 * entropy)
        optimizer.zero_grad()
        oracle.mean_of_samples(losses, step).backward()
        torch.nn.utils.clip_grad_norm_(trained, oracle.CLIP)
        optimizer.step()
    return oracle.text_weights(model)


@pytest.mark.parametrize(
    ("hook", "layout"),
    [("with_entropy", {}), ("with_entropy", {"tp": 2, "cp": 2, "sp": True}), ("touching", {"tp": 2})],
)
def test_the_update_equals_transformers_in_any_layout_and_with_shared_prefixes(checkpoint, expected, hook, layout):
    oracle.assert_same_update(checkpoint("qwen3_5"), update(checkpoint("qwen3_5"), hook, **layout), expected)


def test_under_cp_a_hook_that_touches_the_logits_is_told_what_to_do(checkpoint):
    with pytest.raises(JobError, match=r"touching uses the logits themselves \(`add`\).*get_log_probs_and_entropy"):
        update(checkpoint("qwen3_5"), "touching", cp=2)
