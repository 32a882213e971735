"""RetNet against torchscale, on packed samples. test_parity.py has its updates under TP and PP."""

import json

import pytest
import torch
import torch.distributed as dist

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.retnet import write_config
from harness.training import layout_flags, random_sequences, trainer_config
from slimecp.config import parse_config
from slimecp.config.architecture import read_architecture
from slimecp.errors import UsageError
from slimecp.losses.responses import Response
from slimecp.trainer import Trainer

SEQUENCES = random_sequences(shapes=[(5, 60), (1, 1), (33, 300), (1, 2), (9, 20)])
SMALLER = {"decoder_layers": 1, "decoder_retention_heads": 2}  # Triton's interpreter is slow
SWISH = {"activation_fn": "swish", "no_scale_embedding": False, "share_decoder_input_output_embed": True}


def logits_and_gradients(config):
    trainer, responses = Trainer(config), [Response.of(sequence) for sequence in SEQUENCES]

    def loss(output):
        logits = trainer._passes.layout(responses).gather(output.logits()[0].detach())
        return -output.scores()[0].sum(), logits

    [logits] = trainer._passes.forward_backward([responses], loss)
    gradients = {parameter: parameter.main_grad for parameter in trainer._model.parameters()}
    for gradient in gradients.values():
        dist.all_reduce(gradient)
    return logits[:, : config.architecture.vocab_size], dict(trainer._gatherer.named_tensors(gradients))


@pytest.mark.parametrize(
    ("cp", "options", "backend"),
    [(1, {}, "torch"), (2, SWISH | SMALLER, "triton"), (4, SWISH, "torch"), (4, {}, "torch")],
)
def test_logits_and_gradients_match_torchscale(checkpoint, cp, options, backend):
    folder = checkpoint("retnet", **options)
    model = load_reference(folder)
    expected = torch.cat([model(input_ids=torch.tensor(each.tokens).long()[None]).logits[0] for each in SEQUENCES])
    for each in SEQUENCES:
        log_probs = oracle.score(model, each.tokens, each.response_length, temperature=1)[0]
        (-log_probs[each.loss_mask].sum()).backward()

    config = trainer_config(folder, *layout_flags(cp=cp), "--gdn-backend", backend)
    logits, gradients = run_ranks(cp, logits_and_gradients, config)[0]
    assert (logits - expected).abs().max() < 1e-4
    assert gradients.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        assert (gradients[name] - parameter.grad).abs().max() < 1e-4 * parameter.grad.abs().max(), name


def test_generation_is_refused_and_text_needs_no_further_flag(tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"input": "a"}))
    flags = f"--hf-checkpoint {write_config(tmp_path)} --prompt-data {tmp_path}/text.jsonl --num-rollout 1".split()
    flags += ["--rollout-batch-size", "8"]
    for purpose in ("train", "plan"):
        assert parse_config([*flags, "--loss-type", "sft_loss"], purpose).debug.debug_train_only
    with pytest.raises(UsageError, match="SGLang has no RetNet"):
        parse_config([*flags, "--rm-type", "random", "--rollout-max-response-len", "4"])
    with pytest.raises(UsageError, match=r"size 8 does not divide the model's retention heads \(4\)"):
        parse_config([*flags, "--loss-type", "sft_loss", "--tensor-model-parallel-size", "8"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dropout": 0.1}, "dropout=0.1 is not supported"),
        ({"subln": False, "decoder_normalize_before": False}, "decoder_normalize_before=False"),
        ({"activation_fn": "tanh"}, "activation_fn='tanh'"),
        ({"vocab_size": -1}, "vocab_size must be a positive"),
        ({"decoder_value_embed_dim": 50}, "50 is not a multiple"),
        ({"decoder_embed_dim": 36}, "of an even size"),
    ],
)
def test_a_config_that_means_something_else_is_refused(tmp_path, fields, message):
    with pytest.raises(UsageError, match=message):
        read_architecture(write_config(tmp_path, **fields))
