"""One real SGLang server that decodes with the MTP head as its draft, compared with transformers."""

import base64
import time
from dataclasses import replace

import pytest
import torch

from harness.draft_oracle import Draft
from harness.models import load_reference, tiny_checkpoint
from slimecp.engine.router.handle import Router
from slimecp.errors import JobError
from slimecp.system.threads import for_each, in_background
from tests.engine.setups import job_config, local_engine
from tests.engine.test_real_engine import Served, log_prob_gap, prompts, routing_gap, trainer_weights, write_weights

pytestmark = pytest.mark.slow  # they need an engine of their own
STEPS = 3
SPECULATION = f"""--sglang-speculative-algorithm NEXTN --sglang-speculative-num-steps {STEPS}
    --sglang-speculative-eagle-topk 1 --sglang-speculative-num-draft-tokens {STEPS + 1}""".split()
SHARED = {"draft.model.embed_tokens.weight", "draft.lm_head.weight"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe", mtp=True)
    config = job_config(model, *SPECULATION, "--mtp-num-layers", 1, "--enable-mtp-training")
    config = replace(config, routing=replace(config.routing, use_rollout_routing_replay=True))
    logs = tmp_path_factory.mktemp("logs")
    served = Served(config, local_engine(config, logs), Router(config, logs), logs)
    fleet = served.fleet(None)
    try:
        fleet.start()
        yield served
    finally:
        fleet.stop()


@pytest.fixture(autouse=True)
def checkpoint_weights(served):
    served.engine.resume()
    served.engine.client.post("/update_weights_from_disk", model_path=str(served.config.model_dir))


def guessable_weights(served, seed):
    """The output is mostly one of two tokens, so a random head guesses about half of them."""
    weights = trainer_weights(served.config.model_dir, seed)
    output = weights["lm_head.weight"] * 0.1
    output[7] = 16 * torch.nn.functional.normalize(output[7], dim=0)
    output[8] = -output[7]
    return weights | {"lm_head.weight": output}


def with_fused_experts(weights):
    """The head's, as a trainer sends them."""
    experts = "mtp.layers.0.mlp.experts"
    sent = {name: weight for name, weight in weights.items() if experts not in name}
    numbers = range((len(weights) - len(sent)) // 3)
    for parts in ("gate_up", "down"):
        each = ([weights[f"{experts}.{number}.{part}_proj.weight"] for part in parts.split("_")] for number in numbers)
        sent[f"{experts}.{parts}_proj"] = torch.stack([torch.cat(matrices) for matrices in each])
    return sent


@pytest.fixture
def guessable(served, tmp_path):
    """The folder of the weights that the engine serves."""
    folder = write_weights(served.config.model_dir, tmp_path / "model", guessable_weights(served, seed=1))
    served.engine.client.post("/update_weights_from_disk", model_path=str(folder))
    return folder


def response_of(reply):
    return [token for _, token, _ in reply["output_token_logprobs"]]


def draft_checksums(served):
    return {name: value for name, value in served.checksums().items() if name.startswith("draft.")}


@pytest.mark.parametrize("colocate", [False, True])
def test_each_sync_replaces_the_draft(served, tmp_path, colocate):
    source = served.config.model_dir
    fleet = served.fleet(
        served.streaming(lambda: with_fused_experts(trainer_weights(source, fleet.weight_version)), colocate=colocate)
    )
    for version in (1, 2):
        before = draft_checksums(served)
        if colocate:
            fleet.release_memory()
        fleet.sync_weights()
        synced = draft_checksums(served)
        assert "draft.fc.weight" in synced and all("rotary" in name for name, _ in synced.items() & before.items())
        expected = write_weights(source, tmp_path / str(version), trainer_weights(source, version))
        served.engine.client.post("/update_weights_from_disk", model_path=str(expected))
        assert synced == draft_checksums(served)


def test_a_restarted_engine_gets_the_trained_draft(served):
    fleet = served.fleet(served.streaming(lambda: trainer_weights(served.config.model_dir, seed=1)))
    fleet.sync_weights()
    trained = draft_checksums(served)
    served.engine.crash()
    while not fleet.restart_counts()["engine"]:
        time.sleep(0.05)
        fleet.check_alive()
    assert draft_checksums(served) == trained


def test_the_proof_names_what_the_draft_did_not_get(served):
    weights = trainer_weights(served.config.model_dir)
    del weights["mtp.fc.weight"], weights["mtp.layers.0.self_attn.k_proj.weight"]
    with pytest.raises(JobError, match=r"unset: draft\.fc\.weight, draft\.model\.layers\.0\.qkv_proj\.weight$"):
        served.fleet(served.streaming(lambda: weights)).sync_weights()


def test_a_draft_that_is_not_trained_is_kept_and_its_loss_is_noticed(served):
    source = served.config.model_dir
    frozen = replace(served, config=job_config(source, *SPECULATION))
    policy = {name: weight for name, weight in trainer_weights(source, seed=1).items() if not name.startswith("mtp.")}
    before, fleets = draft_checksums(served), [frozen.fleet(frozen.streaming(lambda: policy)) for _ in range(2)]
    for fleet in fleets:
        fleet.sync_weights()
    fleets[0].release_memory()
    fleets[0].sync_weights()
    assert {name for name, value in draft_checksums(served).items() if value != before[name]} == SHARED

    fleets[1].release_memory()
    served.engine.client.post("/weights_checker", action="reset_tensors", selector="draft")  # as without its backup
    with pytest.raises(JobError, match=r"lost these tensors with its memory.*: draft\.fc\.weight, "):
        fleets[1].sync_weights()


def test_log_probs_experts_and_passes_are_those_of_transformers(served, tmp_path):
    weights, batch = guessable_weights(served, seed=2), prompts(2, 3, 9, 30, 63, 70)
    served.fleet(served.streaming(lambda: weights)).sync_weights()
    folder = write_weights(served.config.model_dir, tmp_path / "model", weights)
    model, draft, counts = load_reference(folder), Draft(folder), []
    replies = for_each(batch, lambda prompt: served.generate(prompt, tokens=40, return_routed_experts=True))
    for prompt, reply in zip(batch, replies, strict=True):
        tokens = [*prompt, *response_of(reply)]
        assert log_prob_gap(model, prompt, reply) < 1e-3
        ids = torch.frombuffer(bytearray(base64.b64decode(reply["routed_experts"])), dtype=torch.int32)
        experts = ids.long().view(len(tokens) - 1, served.config.architecture.layers, -1)
        assert routing_gap(model, tokens, experts, slice(0, -1)) < 1e-3
        if replayed := draft.verifying_passes(prompt, response_of(reply), STEPS):
            counts.append((reply["spec_verify_ct"], replayed))
    counted, replayed = zip(*counts, strict=True)
    assert counted == replayed and min(counted) < 33


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (20, 0.7)])
def test_tokens_follow_the_policys_distribution(served, guessable, top_k, top_p):
    temperature, batch = 3.0, prompts(*[4] * 32)
    sampling = {"max_new_tokens": 32, "ignore_eos": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    replies = for_each(batch, lambda prompt: served.generate(prompt, sampling_params=sampling))
    assert sum(reply["spec_num_correct_drafts"] for reply in replies) > 50
    tokens = torch.tensor([[*prompt, *response_of(reply)] for prompt, reply in zip(batch, replies, strict=True)])
    model = load_reference(guessable)
    assert log_prob_gap(model, batch[0], replies[0], temperature) < 1e-3
    with torch.no_grad():
        logits = model(tokens).logits[:, 3:-1] / temperature
    probs, order = logits.softmax(-1).sort(descending=True)
    probs[probs.cumsum(-1) - probs > top_p + 1e-3] = 0
    if top_k > 0:
        probs[..., top_k:] = 0
    probs /= probs.sum(-1, keepdim=True)
    drawn = order == tokens[:, 4:, None]
    # A point taken evenly from each drawn token's stretch of the cumulative distribution is uniform.
    points = probs.cumsum(-1)[drawn] - probs[drawn] * torch.rand(tokens[:, 4:].numel())
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a right sampler fails this about once in a million runs.
    assert (points.sort().values - torch.linspace(0, 1, len(points))).abs().max() < 0.086


def test_a_second_turn_does_not_see_guesses_that_were_accepted_past_the_first_turns_end(served, guessable):
    def two_turns(prompt):
        first = served.generate(prompt, tokens=5)
        prompt = [*prompt, *response_of(first), 1, 2]
        return prompt, served.generate(prompt), 1 + first["spec_verify_ct"] + first["spec_num_correct_drafts"] > 5

    model, turns = load_reference(guessable), for_each(prompts(*[6] * 40), two_turns)
    assert any(went_past for *_, went_past in turns) and any(reply["cached_tokens"] > 6 for _, reply, _ in turns)
    assert max(log_prob_gap(model, prompt, reply) for prompt, reply, _ in turns) < 1e-3


def test_nothing_follows_a_stop_that_was_accepted_among_other_guesses(served, guessable):
    sampling = {"max_new_tokens": 64, "stop_token_ids": [8]}
    replies = for_each(prompts(*range(3, 35)), lambda prompt: served.generate(prompt, sampling_params=sampling))
    stopped = [reply for reply in replies if reply["finish_reason"].get("matched") == 8]
    assert len(stopped) > 16
    for reply in stopped:
        assert response_of(reply).index(8) + 1 == len(response_of(reply)) == reply["completion_tokens"]


def test_requests_go_on_through_a_retracting_sync_until_an_abort(served, tmp_path):
    weights, batch = {str(seed): guessable_weights(served, seed) for seed in (1, 2)}, prompts(5, 70)
    fleet = served.fleet(served.streaming(lambda: weights[str(fleet.weight_version)]))
    fleet.sync_weights()
    asked = {"tokens": 4000, "return_routed_experts": True}
    running = [in_background(lambda p=prompt: served.generate(p, **asked)) for prompt in batch]
    while served.running_requests() < len(batch):
        time.sleep(0.01)
    served.generate([1], tokens=12)  # the others advance beside it
    fleet.sync_weights("retract")
    served.generate([1], tokens=12)
    fleet.abort_all()
    source = served.config.model_dir
    models = {name: load_reference(write_weights(source, tmp_path / name, each)) for name, each in weights.items()}
    for prompt, request in zip(batch, running, strict=True):
        reply = request.result(120)
        scored, spans = reply["output_token_logprobs"], reply["weight_versions"]
        assert ([span["version"] for span in spans], spans[-1]["end"]) == (["1", "2"], len(scored))
        rows = len(base64.b64decode(reply["routed_experts"])) // (4 * served.config.model.moe_router_topk)
        assert rows == (len(prompt) + len(scored) - 1) * served.config.architecture.layers
        for span in spans:
            part = {"output_token_logprobs": scored[span["start"] : span["end"]]}
            assert log_prob_gap(models[span["version"]], prompt + response_of(reply)[: span["start"]], part) < 1e-3
