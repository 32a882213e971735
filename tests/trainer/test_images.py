"""Training on images, against transformers and its image processor."""

import json

import pytest
import torch

from harness import mtp_oracle, oracle
from harness.image_oracle import PLACEHOLDER, SHAPE, Viewer, random_image, sequence_of
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.config.tower import VISION_SPEC, trains_tower
from slimecp.errors import UsageError
from slimecp.losses.hooks import LossHooks
from slimecp.trainer import Trainer, image_features, image_routes
from slimecp.trainer.actor_critic import ActorWithCritic
from slimecp.weights.check import check_start
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.start import find_start
from tests.trainer.test_critic import train as train_both
from tests.weights.folders import assert_same_bits, read_tensors, rewritten

IMAGES = ("--spec", *VISION_SPEC)
# Adam then moves each weight by minus its gradient.
PLAIN_STEP = ("--lr", 1e6, "--adam-eps", 1e6, "--weight-decay", 0, "--clip-grad", 0, "--lr-decay-style", "constant")
FLAGS = (*IMAGES, *PLAIN_STEP, "--rollout-temperature", oracle.TEMPERATURE)

WIDE, TWIN, TALL, DOT = random_image(2, 5, 0), random_image(2, 5, 1), random_image(6, 3, 2), random_image(1, 1, 3)
ASK, ANSWER = [1, 2, 3], [7, 8, 9, 10, 11]
MIXED = [
    sequence_of(prompt, response, index)
    for index, (prompt, response) in enumerate(
        [
            ([ASK, WIDE, [4, 5]], [ANSWER]),
            ([ASK, TWIN, [4, 5]], [ANSWER]),  # the same tokens
            ([ASK, WIDE, [4, 5]], [[20, 21], TALL, [22, PLACEHOLDER, 23]]),  # an observation, and a sampled pad
            ([list(range(30, 47))], [list(range(50, 61))]),
            ([TALL, [6], DOT, [6], WIDE, [12]], [[13, 14, 15]]),
            ([ASK, [PLACEHOLDER] * 10, [4, 5]], [ANSWER]),  # the same tokens again, as text
            ([ASK, WIDE], [[16, 17, 18, 19]]),
            ([[40, 41]], [[42]]),
        ]
    )
]


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.named_weights()}


def step(config, sequences=MIXED):
    """The report, the weights afterwards, and what the last stage scored."""
    scored = []
    trainer = Trainer(config, LossHooks(postprocess=lambda _, responses: scored.extend(responses)))
    return train_rollout(trainer, config, sequences), weights_of(trainer), scored


def assert_scores(responses, field, viewer):
    assert {each.sequence.index for each in responses} == set(range(len(MIXED)))
    with torch.no_grad():
        expected = [viewer.log_probs(sequence) for sequence in MIXED]
    assert (expected[0] - expected[1]).abs().max() > 0.01
    for response in responses:
        assert (getattr(response, field) - expected[response.sequence.index]).abs().max() < 1e-4


def assert_gradients(before, after, gradients):
    assert after.keys() == gradients.keys()
    for name, wanted in gradients.items():
        rounding = 2 * torch.finfo(torch.float32).eps * before[name].abs().max()
        assert (before[name] - after[name] - wanted).abs().max() <= 1e-3 * wanted.abs().max() + rounding, name


JOBS = {
    "TP2 x PP2 x CP2, shared prefixes": (
        *("qwen3_5", {"tp": 2, "pp": 2, "cp": 2, "sp": True}),
        "--share-prefixes on --recompute-granularity full",
    ),
    "TP2 x DP2, whole sequences": ("qwen3_5", {"tp": 2, "dp": 2}, "--max-tokens-per-gpu 50"),
    "DP2 x EP2, in small pieces": ("qwen3_5_moe", {"dp": 2, "ep": 2}, "--max-tokens-per-gpu 50"),
}


@pytest.mark.parametrize("job", [next(iter(JOBS)), *(pytest.param(job, marks=pytest.mark.slow) for job in [*JOBS][1:])])
def test_log_probs_and_gradients_match_transformers(checkpoint, monkeypatch, job):
    family, layout, more = JOBS[job]
    folder, reference = checkpoint(family, **SHAPE), checkpoint(family, seed=1, **SHAPE)
    if in_pieces := "pieces" in job:
        monkeypatch.setattr(image_routes, "CHUNK_TOKENS", 10)
        monkeypatch.setattr(image_routes, "EXCHANGED_ROWS", 4)
        monkeypatch.setattr(image_features, "recomputed_blocks", lambda *_: 1)
    flags = (*FLAGS, *layout_flags(**layout), *more.split(), "--use-kl-loss", "--load", folder)
    config = trainer_config(folder, *flags, reference=reference)
    results = run_ranks(config.world_size, step, config, timeout=120)
    (report, weights, _), responses = results[0], [each for *_, scored in results for each in scored]

    policy = Viewer(folder)
    assert_scores(responses, "old_log_probs", policy)
    assert_scores(responses, "ref_log_probs", Viewer(reference))
    gradients = policy.gradients(MIXED)
    assert all(each.any() for name, each in gradients.items() if "visual" in name)
    assert_gradients(policy.weights(), weights, gradients)
    norm = torch.stack([each.norm() for each in gradients.values()]).norm().item()
    assert report.steps[0]["train/grad_norm"] == pytest.approx(norm, rel=2e-4)
    assert any(each.sequence.shared_prefix > len(ASK) for each in responses) or "shared" not in job
    # Four images: by the reference, by the old policy, whose features the step takes, and again for backward.
    assert report.rollout["perf/tower_forwards"] == 4 * (3 + 0.5 * in_pieces)
    assert report.rollout["perf/tower_backwards"] == 4


@pytest.mark.slow
def test_eight_samples_of_one_image_cost_two_forwards_and_one_backward(checkpoint):
    """Counted at the tower's first block, and not by the trainer. A rollout of text follows, and costs none."""
    group = [sequence_of([[number], TALL, ASK], [[number, 9]], number) for number in range(8)]
    flags = (*IMAGES, *layout_flags(cp=2, dp=2), "--max-tokens-per-gpu", 25, "--use-rollout-entropy")
    config = trainer_config(checkpoint("qwen3_5", **SHAPE), *flags)

    def count():
        trainer, forwards, backwards = Trainer(config), [], []
        block = trainer._model.module.model.visual.blocks[0]
        block.register_forward_hook(lambda _, __, out: forwards.append(len(out)))
        block.norm1.weight.register_hook(lambda _: backwards.append(1))
        assert train_rollout(trainer, config, group).rollout["perf/micro_batches"] > 1
        assert train_rollout(trainer, config, random_sequences(shapes=[(3, 4)] * 8), 1).steps[0]["train/grad_norm"] > 0
        return forwards, backwards

    forwards, backwards = (sum(column, []) for column in zip(*run_ranks(4, count), strict=True))  # noqa: RUF017
    assert (forwards, backwards) == ([4 * 18] * 2, [1])


@pytest.mark.slow
def test_the_teacher_the_critic_and_the_mtp_head_see_images(checkpoint):
    folder, teacher = checkpoint("qwen3_5", mtp=True, **SHAPE), checkpoint("qwen3_5", seed=1, **SHAPE)
    flags = f"""--advantage-estimator ppo --use-opd --opd-type megatron --opd-teacher-load {teacher} --mtp-num-layers 1
    --enable-mtp-training --share-prefixes on --critic-lr 1e6"""
    config = trainer_config(folder, *FLAGS, *flags.split(), *layout_flags(pp=2, cp=2))

    def run():
        scored = []
        pair = ActorWithCritic(config, LossHooks(postprocess=lambda _, responses: scored.extend(responses)))
        before = weights_of(pair.critic)
        critic, actor = train_both(pair, config, MIXED)
        return critic, actor, before, weights_of(pair.critic), scored[-len(MIXED) :]

    critic, actor, before, after, responses = run_ranks(4, run, timeout=120)[-1]
    assert_scores(responses, "teacher_log_probs", Viewer(teacher))
    viewer, head = Viewer(folder), mtp_oracle.Mtp(folder)
    losses = torch.cat([viewer.mtp_losses(head, each) for each in MIXED])
    assert actor.steps[0]["train/mtp_loss"] == pytest.approx(losses.mean().item(), abs=1e-5)

    viewer.model.lm_head = torch.nn.Linear(32, 1)
    viewer.model.lm_head.load_state_dict({name: before[f"output_layer.{name}"] for name in ("weight", "bias")})
    values = [viewer.logits(each)[:, 0] for each in MIXED]
    assert all((each.values - values[each.sequence.index]).abs().max() < 1e-5 for each in responses)
    oracle.mean_of_samples(
        [(own - each.reward) ** 2 for own, each in zip(values, MIXED, strict=True)], MIXED
    ).backward()
    gradients = {name: each.grad for name, each in viewer.model.named_parameters() if "visual" in name}
    assert_gradients(before, {name: after[name] for name in gradients}, gradients)
    assert actor.rollout["perf/tower_backwards"] == critic.rollout["perf/critic_tower_backwards"] == 4
    assert critic.rollout["perf/critic_tower_forwards"] == 8


def run_job(config, rollouts, out=None, sequences=MIXED):
    check_start(config, find_start(config))
    trainer = Trainer(config)
    for rollout_id in rollouts:
        report = train_rollout(trainer, config, sequences, rollout_id)
        if config.checkpoint.save:
            trainer.save(rollout_id)
    if out:
        trainer.save_hf(str(out))
    trainer.offload()  # as for a colocated sync
    return report, weights_of(trainer)


def job(folder, *flags, rollouts=(0,), out=None, sequences=MIXED):
    config = trainer_config(folder, *flags)
    return run_ranks(config.world_size, run_job, config, rollouts, out, sequences, timeout=120)[0]


@pytest.mark.slow
def test_a_second_step_does_not_take_the_old_policys_features(checkpoint):
    report, _ = job(checkpoint("qwen3_5", **SHAPE), *IMAGES, "--global-batch-size", 4)
    # The old policy has four images, and each step three of them.
    assert (report.rollout["perf/tower_forwards"], report.rollout["perf/tower_backwards"]) == (4 + 3 + 2 * 3, 2 * 3)


def tower_of(weights):
    return {name: tensor for name, tensor in weights.items() if "visual" in name}


@pytest.mark.slow
def test_a_trained_tower_is_saved_resumed_and_exported(checkpoint, tmp_path):
    folder, run = checkpoint("qwen3_5", **SHAPE), tmp_path / "run"
    flags = (*IMAGES, "--lr", 0.05, "--adam-eps", 0.01, "--lr-decay-style", "constant")
    _, straight = job(folder, *flags, "--save", run, *layout_flags(tp=2, sp=True), rollouts=(0, 1), out=tmp_path / "hf")
    _, resumed = job(folder, *flags, "--load", run / "iter_0000000", rollouts=(1,))
    oracle.assert_same_change(Viewer(folder).weights(), resumed, straight)

    assert main(["export", str(run), str(tmp_path / "offline")]) == 0
    for export in ("hf", "offline"):
        assert_same_bits(tower_of(Viewer(tmp_path / export).weights()), tower_of(straight))


@pytest.mark.slow
def test_a_text_job_stores_no_tower_and_its_checkpoint_starts_a_job_with_a_frozen_one(checkpoint, tmp_path):
    folder, run = checkpoint("qwen3_5", **SHAPE), tmp_path / "run"
    report, text = job(folder, "--save", run, sequences=random_sequences(shapes=[(3, 4)] * 8))
    assert not any("visual" in key or "tower" in key for key in [*read_metadata(run / "iter_0000000"), *report.rollout])

    with pytest.raises(UsageError, match=r"model.visual.* was not trained when .* --no-load-optim"):
        job(folder, *IMAGES, "--load", run)
    frozen = (*IMAGES, "--freeze-params-name-list", "visual", "--global-batch-size", 4, "--lr", 0.01)
    assert not trains_tower(trainer_config(folder, *frozen))
    report, weights = job(folder, *frozen, "--load", run, rollouts=(1,))
    assert_same_bits(tower_of(weights), tower_of(read_tensors(folder)))
    assert not torch.equal(weights["model.norm.weight"], text["model.norm.weight"])
    # Both steps take the old policy's features.
    assert (report.rollout["perf/tower_forwards"], report.rollout["perf/tower_backwards"]) == (4, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:Found missing adapter keys")
def test_lora_on_the_tower_matches_peft(checkpoint, tmp_path):
    """Only the tower and the last layer are adapted, so a rank without images has no other cause for a backward."""
    from peft import LoraConfig, PeftModel, get_peft_model

    folder, targets = checkpoint("qwen3_5", **SHAPE), ["qkv", "attn.proj", "linear_fc2", "o_proj"]
    torch.manual_seed(0)
    model = get_peft_model(load_reference(folder), LoraConfig(r=3, lora_alpha=6, target_modules=targets))
    factors = {name: each for name, each in model.named_parameters() if "lora_" in name}
    for factor in factors.values():
        factor.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "start")
    lora = ("--lora-rank", 3, "--lora-alpha", 6, "--target-modules", "qkv,attn.proj,visual.*.linear_fc2,o_proj")
    flags = (*FLAGS, *lora, "--lora-adapter-path", tmp_path / "start", "--save", tmp_path / "run")
    assert trains_tower(trainer_config(folder, *flags))
    assert not trains_tower(trainer_config(folder, *flags, "--exclude-modules", "visual.*"))
    _, sent = job(folder, *flags, *layout_flags(tp=2, sp=True), out=tmp_path / "hf")

    Viewer(folder, model).gradients(MIXED)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "offline")]) == 0
    for export in (tmp_path / "hf", tmp_path / "offline"):
        trained = PeftModel.from_pretrained(load_reference(folder), export / "adapter")
        after = {name: each for name, each in trained.named_parameters() if "lora_" in name}
        assert_gradients(factors, after, {name: each.grad for name, each in factors.items()})
        merged = tower_of(trained.merge_and_unload().state_dict())
        torch.testing.assert_close(tower_of(sent), merged)
        torch.testing.assert_close(tower_of(read_tensors(export)), merged)


def test_what_cannot_read_images_is_refused_before_it_starts(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="this qwen3_5_text model has no vision tower"):
        trainer_config(checkpoint("qwen3_5_text"), *IMAGES)

    def check(folder):
        config = trainer_config(folder, *IMAGES)
        check_start(config, find_start(config))

    folder = checkpoint("qwen3_5", **SHAPE)
    text = {name: tensor for name, tensor in read_tensors(folder).items() if "visual" not in name}
    with pytest.raises(UsageError, match=r"has no tensors model.visual"):
        check(rewritten(folder, tmp_path / "text", lambda _: text))
    copy = rewritten(folder, tmp_path / "copy")
    for path in copy.glob("*processor_config.json"):
        path.unlink()
    with pytest.raises(UsageError, match=r"image processor's settings.*preprocessor_config.json"):
        check(copy)
    config = json.loads((copy / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [1]
    (copy / "config.json").write_text(json.dumps(config))
    trainer_config(copy)
    with pytest.raises(UsageError, match=r"deepstack_visual_indexes=\[1\] is not supported"):
        check(copy)
