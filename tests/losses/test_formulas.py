"""Every estimator and loss option against a formula written sample by sample, in value and in gradient."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from harness.algorithms import ALGORITHMS
from harness.ppo_oracle import gae
from harness.training import random_sequences, trainer_config
from slimecp.config import parse_config
from slimecp.losses.advantages import assign_advantages, generalized_advantages, whiten_advantages
from slimecp.losses.hooks import LossHooks
from slimecp.losses.policy import LOG_PROB_GAP, policy_loss
from slimecp.losses.responses import Response, ResponseBatch

CPU = torch.device("cpu")


def make_samples(options):
    generator = torch.Generator().manual_seed(0)
    samples = []
    for sequence in random_sequences():
        noise = torch.randn(5, sequence.response_length, generator=generator)
        new = -2 + 0.3 * noise[0]
        engine = new + 0.3 * noise[3]
        samples.append(
            SimpleNamespace(
                sequence=sequence,
                mask=torch.tensor(sequence.loss_mask),
                new=new.clone().requires_grad_(),
                old=engine if options.use_rollout_logprobs else new + 0.3 * noise[1],
                ref=new + 1.5 * noise[2],
                engine=engine,
                entropy=noise[4].abs().requires_grad_(),
            )
        )
    return samples


def kl(difference, kind, weight=1):
    k3 = (-difference).exp() - 1 + difference
    value = weight * {"k1": difference, "k2": difference**2 / 2, "k3": k3, "low_var_kl": k3}[kind]
    return value.clamp(-10, 10) if kind == "low_var_kl" else value


def advantages_by_formula(samples, options):
    result = []
    for s in samples:
        penalty = options.kl_coef * kl(s.old - s.ref, options.kl_loss_type) * s.mask
        values = torch.full_like(penalty, s.sequence.reward)
        if options.advantage_estimator == "reinforce_plus_plus_baseline":
            values -= penalty
        if options.advantage_estimator == "reinforce_plus_plus":
            last = max((t for t in range(len(values)) if s.mask[t]), default=None)
            running = 0
            for t in s.mask.nonzero().flatten().tolist()[::-1]:
                values[t] = running = (t == last) * s.sequence.reward - penalty[t] + options.gamma * running
        result.append(values)
    if options.normalize_advantages:
        kept = torch.cat([values[s.mask] for values, s in zip(result, samples, strict=True)])
        result = [(values - kept.mean()) / (kept.var() + 1e-8).sqrt() for values in result]
    return result


def loss_by_formula(samples, options):
    total = 0
    for s, advantage in zip(samples, advantages_by_formula(samples, options), strict=True):
        count = max(1, int(s.mask.sum()))
        mean_log_ratio = ((s.new - s.old) * s.mask).sum() / count
        ratio = (mean_log_ratio if options.advantage_estimator == "gspo" else s.new - s.old).exp()
        clipped = ratio.clamp(1 - options.eps_clip, 1 + options.eps_clip_high)
        loss = -torch.min(ratio * advantage, clipped * advantage)
        if options.eps_clip_c:
            loss = torch.where((advantage < 0) & (ratio > options.eps_clip_c), -options.eps_clip_c * advantage, loss)
        if options.advantage_estimator == "cispo":
            loss = -clipped.detach() * advantage * s.new
        if options.use_opsm and -mean_log_ratio > options.opsm_delta:
            loss = loss * (advantage >= 0)
        if options.use_tis:
            loss = loss * (s.old - s.engine).exp().clamp(options.tis_clip_low, options.tis_clip)
        weight = (s.new - s.old).exp() if options.use_unbiased_kl else 1
        loss = loss - options.entropy_coef * s.entropy
        loss = loss + options.kl_loss_coef * kl(s.new - s.ref, options.kl_loss_type, weight)
        total = total + (loss * s.mask).sum() / (1 if options.calculate_per_token_loss else count)
    return total


def our_loss(samples, options, hooks=None):
    responses = [Response(s.sequence, s.mask, s.engine, s.old, s.ref) for s in samples]
    assign_advantages(responses, options)
    if options.normalize_advantages:
        whiten_advantages(responses, None, CPU)
    batch = ResponseBatch(responses, options.calculate_per_token_loss, CPU)
    log_probs, entropy = torch.cat([s.new for s in samples]), torch.cat([s.entropy for s in samples])
    return policy_loss(batch, log_probs, entropy, options, hooks or LossHooks())


def gradients(loss, samples):
    leaves = [leaf for s in samples for leaf in (s.new, s.entropy)]
    return torch.cat(torch.autograd.grad(loss, leaves, materialize_grads=True))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_value_and_gradient(checkpoint, name):
    options = trainer_config(checkpoint("qwen3_5"), *ALGORITHMS[name].split()).algorithm
    samples = make_samples(options)
    loss, expected = our_loss(samples, options)[0], loss_by_formula(samples, options)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients(loss, samples), gradients(expected, samples), rtol=1e-5, atol=1e-5)

    plain = trainer_config(checkpoint("qwen3_5")).algorithm
    assert abs(loss - loss_by_formula(make_samples(plain), plain)) > 1e-3, "the option made no difference"


def test_metrics_use_the_same_reduction(checkpoint):
    options = trainer_config(checkpoint("qwen3_5")).algorithm
    samples = make_samples(options)
    metrics = our_loss(samples, options)[1]
    kept = [s for s in samples if s.mask.any()]
    torch.testing.assert_close(metrics[LOG_PROB_GAP], sum((s.old - s.engine).abs()[s.mask].mean() for s in kept))
    torch.testing.assert_close(metrics["ppo_kl"], sum((s.old - s.new)[s.mask].mean() for s in kept))
    torch.testing.assert_close(metrics["entropy_loss"], sum(s.entropy[s.mask].mean() for s in kept))


def test_masked_tokens_may_hold_anything(checkpoint):
    options = trainer_config(checkpoint("qwen3_5"), "--use-rollout-logprobs").algorithm
    samples = make_samples(options)
    expected = our_loss(samples, options)[0]
    for s in samples:
        s.engine[~s.mask] = -torch.inf
    loss = our_loss(samples, options)[0]
    assert loss == expected
    assert gradients(loss, samples).isfinite().all()


def test_siblings_share_one_mean():
    first, second = (replace(each, mask_total=10) for each in random_sequences(shapes=[(1, 2), (1, 1)]))
    batch = ResponseBatch([Response.of(first), Response.of(second)], False, CPU)
    assert batch.total(torch.tensor([1.0, 2.0, 3.0])) == pytest.approx(0.6)


def test_metrics_after_a_rejection_cover_the_kept_tokens_and_the_hooks_own_cover_all(checkpoint):
    options = trainer_config(checkpoint("qwen3_5"), "--use-tis").algorithm
    samples = make_samples(options)

    def reject_odd_tokens(batch, losses, trainer_log_probs):
        odd = torch.cat([torch.arange(length) % 2 == 1 for length in batch.lengths])
        return losses, batch.mask & ~odd, {"rejected": odd}

    def total(quantity, tokens=slice(0, None, 2)):
        return sum((quantity(s) * s.mask)[tokens].sum() / s.mask.sum().clamp(min=1) for s in samples)

    def clipped(s):
        ratio = (s.new - s.old).exp()
        return ratio > 1.2 if s.sequence.reward > 0 else ratio < 0.8

    metrics = our_loss(samples, options, LossHooks(mismatch=reject_odd_tokens))[1]
    torch.testing.assert_close(metrics["ppo_kl"], total(lambda s: s.old - s.new))
    torch.testing.assert_close(metrics["pg_clipfrac"], total(clipped))
    torch.testing.assert_close(metrics[LOG_PROB_GAP], total(lambda s: (s.old - s.engine).abs()))
    torch.testing.assert_close(metrics["rejected"], total(lambda s: 1, slice(1, None, 2)))


@pytest.mark.parametrize(("length", "gamma", "lambd"), [(0, 1, 1), (1, 0.9, 0.5), (7, 1, 0), (1 << 17, 1, 0.9999)])
def test_gae_equals_its_recurrence(length, gamma, lambd):
    rewards, values = torch.randn(2, length, generator=torch.Generator().manual_seed(0))
    expected = gae(rewards, values, gamma, lambd)
    torch.testing.assert_close(generalized_advantages(rewards, values, gamma, lambd), expected)


@pytest.mark.parametrize("estimator", ["ppo --lambd 0.9", "reinforce_plus_plus --normalize-advantages --gamma 0.9"])
@pytest.mark.parametrize("output", [0, 2, 300])
def test_credit_does_not_decay_over_a_tools_output(checkpoint, estimator, output):
    options = trainer_config(checkpoint("qwen3_5"), "--advantage-estimator", *estimator.split()).algorithm
    mask = torch.tensor([True] * 2 + [False] * output + [True] * 2 + [False] * output)
    response = Response(replace(random_sequences()[0], reward=1.0), mask, values=7.0 * ~mask)
    assign_advantages([response], options)
    assert response.advantages[mask].tolist() == pytest.approx([0.729, 0.81, 0.9, 1])


@pytest.mark.parametrize(
    ("flags", "asynchronous", "corrected"),
    [
        ("", False, False),
        ("", True, True),
        ("--fully-async", False, True),
        ("--fully-async --max-weight-staleness 0", True, False),
        ("--partial-rollout", False, True),
        ("--partial-rollout --mask-offpolicy-in-partial-rollout", False, False),
        ("--fully-async --use-rollout-logprobs", True, False),
        ("--fully-async --no-correct-mismatch", True, False),
    ],
)
def test_stale_samples_are_corrected_unless_the_user_chose_a_way(checkpoint, flags, asynchronous, corrected):
    words = ["--hf-checkpoint", str(checkpoint("qwen3_5")), *flags.split()]
    options = parse_config(words, "plan", asynchronous).algorithm
    samples = make_samples(options)
    samples[0].engine = None  # a generator that gives no log-probs still trains
    loss = our_loss(samples, options)[0]
    samples[0].engine = samples[0].old
    torch.testing.assert_close(loss, loss_by_formula(samples, replace(options, use_tis=corrected)))
