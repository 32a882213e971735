"""Writes checkpoints as slime does: a stock GPTModel, saved by Megatron's own dist_checkpointing.

The model first has to reproduce transformers' logits, which proves that its weights are where Megatron expects them.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

import slimecp.trainer  # noqa: F401  (lets Megatron run on a CPU)

# isort: split
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from harness.models import load_reference
from harness.ranks import run_ranks
from slimecp.blocks import Attention, LatentAttention, Moe, SigmoidRouter
from slimecp.config.architecture import read_architecture


def write_slime_checkpoint(hf_folder, root, *, tp=1, ep=1, extra=None):
    """`extra` holds more tensors to store, by key. Returns `root`, a folder for --ref-load."""
    shape, reference = read_architecture(hf_folder), load_reference(hf_folder)
    (root / "release").mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("release")
    run_ranks(max(tp, ep), _write, shape, reference, root / "release", tp, ep, extra or {})
    return root


def _write(shape, reference, folder, tp, ep, extra):
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    decoder = reference.get_decoder()
    multi_latent_attention.QuantizedTensor = ()  # without Transformer Engine it is None, which `isinstance` refuses
    model = _gpt_model(shape, decoder, tp, ep).eval()
    for rotary in (module for name, module in model.named_modules() if name.endswith("rotary_pos_emb")):
        rotary.forward = lambda length, of=rotary, **_: of.get_emb(length)  # its cache is keyed by a CUDA device
    with torch.no_grad():
        _copy_weights(shape, decoder, reference.lm_head, model)
        tokens = torch.randint(256, (1, 12), generator=torch.Generator().manual_seed(0))
        hidden_from = torch.ones(1, 1, 12, 12, dtype=torch.bool).triu(1)
        logits = model(tokens, torch.arange(12)[None], hidden_from)
        torch.testing.assert_close(logits[..., : shape.vocab_size], reference(tokens).logits, atol=1e-4, rtol=1e-4)
    others = {
        key: dist_checkpointing.ShardedTensor.from_rank_offsets(key, tensor, replica_id=dist.get_rank())
        for key, tensor in extra.items()
    }
    dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": 0, **others}, folder)


class _Norm(torch.nn.Module):
    """Megatron's own needs Transformer Engine to be zero-centred."""

    returns_residual = False

    def __init__(self, config, hidden_size, eps=1e-6, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.offset, self.eps = int(config.layernorm_zero_centered_gamma), eps

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight + self.offset, self.eps)


class _WrappedGdn(MegatronModule):
    """A Hugging Face mixer and its norm in the place of Megatron's attention, whole on every rank."""

    def __init__(self, config, layer, **_):
        super().__init__(config)
        self.linear_attn, self.input_layernorm = layer.linear_attn, layer.input_layernorm

    def forward(self, hidden, **_):
        return self.linear_attn(self.input_layernorm(hidden).transpose(0, 1)).transpose(0, 1), None


def _gpt_model(shape, decoder, tp, ep):
    latent = shape.find(LatentAttention)
    config = (MLATransformerConfig if latent else TransformerConfig)(
        num_layers=shape.layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.shape_flags().get("ffn_hidden_size"),
        layernorm_epsilon=shape.norm_eps,
        layernorm_zero_centered_gamma=shape.zero_centered_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        **_latent_options(latent, shape) if latent else _attention_options(shape.find(Attention)),
        transformer_impl="local",
        perform_initialization=False,
        tensor_model_parallel_size=tp,
        expert_model_parallel_size=ep,
        hetereogenous_dist_checkpoint=len(set(shape.stack)) > 1,  # numbered layers; else they are stacked
        **_moe_options(shape.find(Moe)),
    )
    specs = [_layer_spec(shape, layer) for layer in decoder.layers]
    return GPTModel(
        config,
        TransformerBlockSubmodules(layer_specs=specs, layer_norm=_Norm),
        vocab_size=shape.vocab_size + -shape.vocab_size % (128 * tp),
        max_sequence_length=64,
        parallel_output=False,
        share_embeddings_and_output_weights=shape.tied_embeddings,
        position_embedding_type="rope",
        rotary_percent=shape.rope["partial_rotary_factor"],
        rotary_base=shape.rope["rope_theta"],
    )


def _attention_options(full):
    return {
        "num_attention_heads": full.heads,
        "num_query_groups": full.kv_heads,
        "kv_channels": full.head_dim,
        "add_qkv_bias": full.qkv_bias,
        "qk_layernorm": full.qk_norm,
        "attention_output_gate": full.gated,
    }


def _latent_options(latent, shape):
    return {
        "num_attention_heads": latent.heads,
        "kv_channels": latent.value_dim,
        "q_lora_rank": latent.query_rank,
        "kv_lora_rank": latent.latent_rank,
        "qk_head_dim": latent.own_dim,
        "qk_pos_emb_head_dim": latent.shared_dim,
        "v_head_dim": latent.value_dim,
        "qk_layernorm": True,
        "rope_type": "rope",
        "rotary_base": shape.rope["rope_theta"],
        "rotary_scaling_factor": 1,
    }


class _AttentionOfAnyWidths(DotProductAttention):
    """Latent attention tells its core the widths, which only Transformer Engine's needs."""

    def __init__(self, *arguments, k_channels=None, v_channels=None, **options):
        super().__init__(*arguments, **options)


def _layer_spec(shape, layer):
    full, latent = shape.find(Attention), shape.find(LatentAttention)
    sparse = hasattr(layer.mlp, "experts")
    experts, has_norms = shape.find(Moe).shape.experts if sparse else None, bool(latent) or full.qk_norm
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=has_norms, multi_latent_attention=bool(latent))
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _Norm
    attention = spec.submodules.self_attention.submodules
    if latent:
        attention.q_layernorm, attention.kv_layernorm = _Norm, _Norm
        attention.core_attention = _AttentionOfAnyWidths
    elif has_norms:
        attention.q_layernorm = attention.k_layernorm = _Norm
    if sparse:  # Transformer Engine does not fuse the norm before a router, so it keeps its own name
        spec.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    if hasattr(layer, "linear_attn"):
        mixer = ModuleSpec(_WrappedGdn, params={"layer": layer})
        spec.submodules = replace(spec.submodules, input_layernorm=IdentityOp, self_attention=mixer)
    return spec


def _moe_options(spec):
    if spec is None:
        return {}
    moe, router = spec.shape, {}
    if isinstance(spec.router, SigmoidRouter):
        router = {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": spec.router.scale,
            "moe_router_num_groups": spec.router.groups,
            "moe_router_group_topk": spec.router.chosen_groups,
        }
    return router | {
        "num_moe_experts": moe.experts,
        "moe_router_topk": moe.top_k,
        "moe_ffn_hidden_size": moe.expert_size,
        "moe_shared_expert_intermediate_size": moe.shared_expert_size or None,
        "moe_shared_expert_gate": bool(moe.shared_expert_size) and spec.gates_shared,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
    }


def _cut(tensor, axis=0):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return tensor.chunk(ranks, axis)[parallel_state.get_tensor_model_parallel_rank()]


def _copy_weights(shape, decoder, head, model):
    def padded(weight):
        return _cut(F.pad(weight, (0, 0, 0, model.vocab_size - len(weight)), value=7.0))

    model.embedding.word_embeddings.weight.copy_(padded(decoder.embed_tokens.weight))
    if not shape.tied_embeddings:
        model.output_layer.weight.copy_(padded(head.weight))
    model.decoder.final_layernorm.weight.copy_(decoder.norm.weight)
    for source, layer in zip(decoder.layers, model.decoder.layers, strict=True):
        if hasattr(source, "self_attn"):
            layer.input_layernorm.weight.copy_(source.input_layernorm.weight)
            _copy_attention(shape, source.self_attn, layer.self_attention)
        layer.pre_mlp_layernorm.weight.copy_(source.post_attention_layernorm.weight)
        if hasattr(source.mlp, "experts"):
            _copy_moe(source.mlp, layer.mlp)
        else:
            _copy_mlp(layer.mlp, source.mlp.gate_proj.weight, source.mlp.up_proj.weight, source.mlp.down_proj.weight)


def _copy_latent_attention(source, attention):
    linears = {"q_down": source.q_a_proj, "q_up": source.q_b_proj}
    for name, linear in (linears | {"kv_down": source.kv_a_proj_with_mqa, "kv_up": source.kv_b_proj}).items():
        getattr(attention, f"linear_{name}_proj").weight.copy_(_cut(linear.weight))
    attention.linear_proj.weight.copy_(_cut(source.o_proj.weight, 1))
    attention.q_layernorm.weight.copy_(source.q_a_layernorm.weight)
    attention.kv_layernorm.weight.copy_(source.kv_a_layernorm.weight)


def _copy_attention(shape, source, attention):
    if (full := shape.find(Attention)) is None:
        _copy_latent_attention(source, attention)
        return
    for kind in ("weight", "bias") if full.qkv_bias else ("weight",):
        q, k, v = (getattr(linear, kind) for linear in (source.q_proj, source.k_proj, source.v_proj))
        queries_and_gates = q.unflatten(0, (full.heads, -1, full.head_dim)).movedim(1, 0).flatten(1, 2)
        groups = torch.cat([part.unflatten(0, (full.kv_heads, -1)) for part in (*queries_and_gates, k, v)], 1)
        getattr(attention.linear_qkv, kind).copy_(_cut(groups.flatten(0, 1)))
    attention.linear_proj.weight.copy_(_cut(source.o_proj.weight, 1))
    if full.qk_norm:
        attention.q_layernorm.weight.copy_(source.q_norm.weight)
        attention.k_layernorm.weight.copy_(source.k_norm.weight)


def _copy_mlp(mlp, gate, up, down):
    mlp.linear_fc1.weight.copy_(torch.cat([_cut(gate), _cut(up)]))
    mlp.linear_fc2.weight.copy_(_cut(down, 1))


def _copy_moe(source, moe):
    moe.router.weight.copy_(source.gate.weight)
    if hasattr(source.gate, "e_score_correction_bias"):
        moe.router.expert_bias.copy_(source.gate.e_score_correction_bias)
    if hasattr(source, "shared_expert_gate"):
        moe.shared_experts.gate_weight.copy_(source.shared_expert_gate.weight)
    if shared := getattr(source, "shared_expert", None) or getattr(source, "shared_experts", None):
        _copy_mlp(moe.shared_experts, shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight)
    for index, expert in zip(moe.local_expert_indices, moe.experts.local_experts, strict=True):
        _copy_mlp(expert, *source.experts.gate_up_proj[index].chunk(2), source.experts.down_proj[index])
