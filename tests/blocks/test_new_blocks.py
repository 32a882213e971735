"""A model of new kinds of block, defined here and nowhere else, is planned, trained, synced and exported.

It has a mixer with both kinds of cache, layers of one block, a router of its own, and a draft head that is trained.
"""

import base64
import json
import pickle
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import slimecp.trainer  # noqa: F401  makes Megatron importable without a GPU

# isort: split
from megatron.core import tensor_parallel

from harness import oracle
from harness.ops import definitions
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp import blocks, families
from slimecp.blocks.lora import plan_adapters
from slimecp.blocks.megatron_names import MegatronName, wrapped_names
from slimecp.blocks.table import Entry, HfTensor, Part, Split, same_name
from slimecp.cli import main
from slimecp.config.freezing import frozen_parameters
from slimecp.engine.sync.protocol import WeightSync
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import Receiver, StreamTransport
from slimecp.errors import JobError, UsageError
from slimecp.families.fields import Fields
from slimecp.models import layer, router
from slimecp.models.common import column_linear, marked, new_parameter, row_linear
from slimecp.ops import causal_attention, causal_conv1d
from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.parameters import ParameterCounts
from slimecp.planner.plan import make_plan
from slimecp.system.network import LOOPBACK
from slimecp.trainer import Trainer
from slimecp.trainer.inputs import local_inputs
from slimecp.trainer.roles import ACTOR
from tests.weights.folders import assert_same_bits, read_tensors

HIDDEN, VOCABULARY, HEADS, KEY, VALUE, TAPS, SCALE, EXPERTS, ROUTED_SCALE = 32, 256, 2, 16, 8, 3, 0.4, 4, 1.5
WIDTH = HEADS * (2 * KEY + VALUE)  # each head's q, k and v are together
SEQUENCES = random_sequences()


@dataclass(frozen=True)
class Toy(blocks.Mixer):
    """A convolution, attention with narrow values, and a gain `D` for each channel."""

    kind, module = "toy", "toy"
    projected_size, mixed_size, pair_flops = WIDTH, HEADS * VALUE, 2 * HEADS * (KEY + VALUE)

    def entries(self, prefix):
        return [
            same_name(prefix, "toy.in_proj.weight", Split.ROWS, WIDTH, HIDDEN),
            same_name(prefix, "toy.taps", Split.ROWS, WIDTH, TAPS),
            same_name(prefix, "toy.D", Split.ROWS, self.mixed_size),
            same_name(prefix, "toy.out_proj.weight", Split.COLUMNS, HIDDEN, self.mixed_size),
        ]

    def megatron_names(self):
        return wrapped_names(self.entries("")) | {"toy.out_proj.weight": MegatronName("mixer.linear_out.weight")}

    def shape_flags(self):
        return {"num_attention_heads": HEADS, "kv_channels": KEY}

    def engine_cache(self, serving):
        token, request = HEADS * (KEY + VALUE) * serving.kv_width, WIDTH * (TAPS - 1) * serving.width
        return blocks.CacheBytes(token // serving.ranks, request // serving.ranks)

    def core_memory(self, share):
        return blocks.Cost(*[share.columns(3 * WIDTH // share.tp)] * 3)

    def split_problems(self, tp, ep):
        return blocks.spec.undivided("toy heads", HEADS, tp)


class ToyModule(nn.Module):
    def __init__(self, config, groups, spec):
        super().__init__()
        self.in_proj, self.out_proj = column_linear(config, groups, WIDTH), row_linear(config, groups, spec.mixed_size)
        for name, rows, *columns in (("taps", WIDTH, TAPS), ("D", spec.mixed_size)):
            parameter = new_parameter(rows // groups.tp.size(), *columns, dtype=config.params_dtype)
            setattr(self, name, marked(parameter, tensor_model_parallel=True))

    def forward(self, hidden, pack):
        convolved = causal_conv1d(self.in_proj(hidden)[0].squeeze(1), self.taps, pack.layout)
        q, k, v = convolved.unflatten(1, (-1, WIDTH // HEADS)).split([KEY, KEY, VALUE], 2)
        return self.out_proj((causal_attention(q, k, v, pack.layout, SCALE).flatten(1) * self.D).unsqueeze(1))[0]


@dataclass(frozen=True)
class Sigmoid(blocks.Router):
    def shape_flags(self):
        return {"moe_router_score_function": "sigmoid"}


class SigmoidModule(router.Router):
    def weigh(self, logits, choice):
        return ROUTED_SCALE * logits.gather(1, choice).sigmoid()


class DraftHead:
    """Each position predicts the next token once more, with a matrix of its own."""

    name, loss_scale = "draft", 0.5

    def __init__(self, config, groups):
        self.groups, self.is_split = groups, config.parallel.sequence_parallel

    def attach(self, holder):
        self.matrix = holder.draft = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def per_label(self, policy, responses, hidden, pack):
        if self.is_split:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.groups.tp)
        inputs = local_inputs(responses, pack.layout, hidden.device)
        return {"loss": F.cross_entropy(self.matrix(hidden[inputs.rows, 0]), inputs.targets, reduction="none")}


def toy_family(config):
    toy, moe = Toy(HIDDEN), blocks.Moe(HIDDEN, blocks.MoeShape(EXPERTS, 2, 16, 16), Sigmoid(), gates_shared=False)
    stack = [blocks.Layer(toy), blocks.Layer(toy, moe), blocks.Layer(blocks.Mlp(HIDDEN, 48)), blocks.Layer(toy)]
    draft = Entry.stacking("draft.weight", Split.NONE, HfTensor("mtp.head.weight", (VOCABULARY, HIDDEN)))
    additions = blocks.Addition(Part.TOWER, ("visual",)), blocks.Addition(Part.DRAFT, ("mtp",), (draft,))
    return Fields(config).architecture("toy", stack, additions=additions)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three lines register the toy. `slimecp init` writes its weights, and a tower is put beside them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(families.READERS, "toy", toy_family)
        patch.setitem(layer.MODULES, Toy, ToyModule)
        patch.setitem(router.ROUTERS, Sigmoid, SigmoidModule)

        folder = tmp_path_factory.mktemp("toy")
        config = {"model_type": "toy", "hidden_size": HIDDEN, "vocab_size": VOCABULARY, "initializer_range": 0.3}
        (folder / "config.json").write_text(json.dumps(config))
        assert main(["init", "--hf-checkpoint", str(folder), "--out", str(folder)]) == 0
        tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
        save_file(tensors | {"model.visual.patch.weight": torch.ones(4, 4)}, folder / "model.safetensors")
        yield folder


def plain_hidden(weights, tokens):
    """The toy model, written out for one sample."""

    def norm(x, name):
        return F.rms_norm(x, (HIDDEN,), weights[f"model.{name}.weight"], 1e-6)

    def toy(x, at):
        in_proj, taps, gain, out_proj = (weights[at + n] for n in ("in_proj.weight", "taps", "D", "out_proj.weight"))
        qkv = definitions.convolution(x @ in_proj.T, taps).unflatten(1, (HEADS, -1)).split([KEY, KEY, VALUE], 2)
        return (definitions.attention(*qkv, SCALE).flatten(1) * gain) @ out_proj.T

    def mlp(x, at):
        gate, up, down = (weights[f"{at}{name}_proj.weight"] for name in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def moe(x, at):
        scores = (x @ weights[f"{at}gate.weight"].T).sigmoid()
        chosen = ROUTED_SCALE * scores * (scores >= scores.topk(2).values[:, -1:])
        return mlp(x, f"{at}shared_expert.") + sum(chosen[:, [n]] * mlp(x, f"{at}experts.{n}.") for n in range(EXPERTS))

    x = weights["model.embed_tokens.weight"][tokens]
    for number, parts in enumerate([[toy], [toy, moe], [mlp], [toy]]):
        for block, name in zip(parts, ("input_layernorm", "post_attention_layernorm"), strict=False):
            module = "toy" if block is toy else "mlp"
            x = x + block(norm(x, f"layers.{number}.{name}"), f"model.layers.{number}.{module}.")
    return norm(x, "norm")


def plain_update(before):
    """One supervised step. Returns both losses, and the new weights."""
    weights = {name: tensor.clone().requires_grad_() for name, tensor in before.items()}
    loss = draft_loss = 0
    for sequence in SEQUENCES:
        tokens = torch.tensor(sequence.tokens).long()
        hidden, scored = plain_hidden(weights, tokens), sequence.prompt_length + torch.arange(sequence.response_length)
        scored = scored[sequence.loss_mask]
        logits = hidden[scored - 1] @ weights["lm_head.weight"].T
        loss += F.cross_entropy(logits, tokens[scored], reduction="sum") / max(1, len(scored)) / len(SEQUENCES)
        logits = hidden[scored - 1].detach() @ weights["mtp.head.weight"].T
        draft_loss += F.cross_entropy(logits, tokens[scored], reduction="sum") / sum(s.mask_total for s in SEQUENCES)
    (loss + DraftHead.loss_scale * draft_loss).backward()
    for is_draft in (False, True):
        nn.utils.clip_grad_norm_([each for name, each in weights.items() if ("mtp" in name) == is_draft], oracle.CLIP)
    torch.optim.Adam(weights.values(), oracle.LR, eps=oracle.ADAM_EPS).step()
    return loss.item(), draft_loss.item(), {name: tensor.detach() for name, tensor in weights.items()}


class Engine:
    """What a sync sees of SGLang, which cannot serve a toy. It keeps the trainer's names, but for those `renamed`."""

    gpu_count, first_gpu, weights_released = 1, 0, False

    def __init__(self, tensors, renamed=None):
        self.client, self.posts, self.renamed = self, [], renamed or {}
        self.tensors = {self.own_name(name): tensor for name, tensor in tensors.items()}
        self.prepare_for_weights = self.resume = lambda: None

    def own_name(self, name):
        module, _, end = name.rpartition(".")
        return f"{module}.{self.renamed.get(end, end)}"

    def within(self, seconds):
        return self

    def post(self, route, **fields):
        self.posts.append((route, fields))
        reached = [name for name in self.tensors if fields.get("selector") == "all" or not name.startswith("mtp.")]
        if fields.get("action") == "reset_tensors":
            for name in set(reached) - set(fields["skip_tensor_list"]):
                self.tensors[name] = torch.rand_like(self.tensors[name])
        for payload in fields.get("serialized_named_tensors", ()):
            bucket = SimpleNamespace(**pickle.loads(base64.b64decode(payload)))
            for each in (each for each in bucket.metadata if self.own_name(each.name) in reached):
                values = bucket.flattened_tensor[each.start_idx : each.end_idx].view(each.dtype).view(each.shape)
                self.tensors[self.own_name(each.name)] = values
        return {"ranks": [{"checksums": {name: hash(self.tensors[name].numpy().tobytes()) for name in reached}}]}


def test_it_is_planned_with_its_cache(folder):
    config = trainer_config(folder, "--rollout-max-context-len", 4096, "--moe-router-score-function", "sigmoid")
    cache = EngineCache.of(config)
    assert cache.token_bytes == 3 * 48 * 4
    assert cache.state_bytes == 3 * 160 * 4 * 5  # SGLang keeps five states for a request
    stored = sum(tensor.numel() for name, tensor in read_tensors(folder).items() if "visual" not in name)
    assert ParameterCounts(config.architecture).total == stored - HIDDEN  # it leaves the final norm out
    plan = make_plan(config)
    assert plan.fits
    assert plan.stages[0].phases["backward"].gradients == 4 * (stored - HIDDEN)


def test_flags_know_its_shapes_and_names(folder):
    for flags, message in [(("--kv-channels", 32), "gives 16"), (layout_flags(tp=4), r"toy heads \(2\)")]:
        with pytest.raises(UsageError, match=message):
            trainer_config(folder, *flags)
    config = trainer_config(folder, "--freeze-params-name-list", r"3\.mixer\.linear_out", r"0\.self_attention\.toy\.D")
    assert frozen_parameters(config) == {(3, "toy.out_proj.weight"), (0, "toy.D")}
    config = trainer_config(folder, "--lora-rank", 4, "--target-modules", "linear_out")
    adapted = [adapter.modules for adapter in plan_adapters(config.architecture, config.lora.settings)]
    assert adapted == [(f"model.layers.{number}.toy.out_proj",) for number in (0, 1, 3)]


@pytest.mark.parametrize("question", ["engine_cache", "megatron_names", "shape_flags"])
def test_a_mixer_cannot_leave_a_question_open(question):
    answers = {name: value for name, value in vars(Toy).items() if not name.startswith("_") and name != question}
    with pytest.raises(TypeError, match=question):
        type("Silent", (blocks.Mixer,), answers)(HIDDEN)


@pytest.mark.parametrize("layout", [{"tp": 2, "sp": True}, {"pp": 2, "cp": 2, "ep": 2}], ids=str)
def test_it_is_trained_synced_and_exported(folder, tmp_path, layout):
    config = trainer_config(
        folder,
        *layout_flags(**layout),
        *("--loss-type", "sft_loss", "--disable-compute-advantages-and-returns", "--recompute-granularity", "full"),
        *("--lr", oracle.LR, "--adam-eps", oracle.ADAM_EPS, "--clip-grad", oracle.CLIP, "--weight-decay", 0),
        *("--save", tmp_path / "saved", "--save-interval", 1, "--colocate"),
    )

    def job():
        trainer, recorder = Trainer(config, role=replace(ACTOR, side_head=DraftHead)), Engine({})
        report = train_rollout(trainer, config, SEQUENCES)
        sender = WeightSender(config, dist.get_rank(), LOOPBACK)
        names = sender.sync(trainer.named_weights, [Receiver(recorder, 1, 0)], 1)
        trainer.save_hf(str(tmp_path / "from_job"))
        trainer.save(0)
        trainer.wait_for_save()
        return report.steps[0], names, recorder.posts

    metrics, names, posts = run_ranks(config.world_size, job)[0]
    original, exported = read_tensors(folder), read_tensors(tmp_path / "from_job")
    before = {name: tensor for name, tensor in original.items() if "visual" not in name}
    *losses, expected = plain_update(before)
    assert [metrics["train/loss"], metrics["train/draft_loss"]] == pytest.approx(losses, abs=1e-4)
    oracle.assert_same_change(before, {name: exported[name] for name in before}, expected)
    assert torch.equal(exported["model.visual.patch.weight"], original["model.visual.patch.weight"])
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "offline")]) == 0
    assert_same_bits(read_tensors(tmp_path / "offline"), exported)

    def synced(engine):
        def stream(receivers, version):
            for route, fields in posts:
                engine.post(route, **fields)
            return names

        WeightSync(config, StreamTransport(stream, config.architecture)).update([engine], 1)
        return engine.tensors

    assert_same_bits(synced(Engine(original)), exported)
    for ignored in ("model.layers.4.toy.D", "mtp.norm.weight"):  # the trainer sends nothing for these
        with pytest.raises(JobError, match=f"unset: {ignored}$"):
            synced(Engine(original | {ignored: torch.ones(4)}))
    with pytest.raises(JobError, match=r"cannot be proven complete: .* \*\.D$"):
        synced(Engine(original, renamed={"D": "gain"}))
