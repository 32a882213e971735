"""DeepSeek-V3's experts and the layers around them, which several families have taken over with their field names."""

from collections.abc import Mapping
from typing import Any

from slimecp.blocks import Addition, Architecture, Layer, Mixer, Moe, MoeNames, MoeShape, SigmoidRouter
from slimecp.blocks.table import Part
from slimecp.families.fields import Fields, refuse_others

UNTIED_ONLY = "SGLang has no tied embeddings (tie_word_embeddings) for this family"


def sigmoid_router(config: Mapping[str, Any], shape: MoeShape, **options: Any) -> SigmoidRouter:
    """From `n_group`, `topk_group`, `norm_topk_prob` and `routed_scaling_factor`."""
    refuse_others(config, scoring_func="sigmoid", topk_method="noaux_tc")
    groups = config.get("n_group") or 1
    chosen = config.get("topk_group") or groups
    if groups > 1 and (shape.experts % groups or shape.experts < 2 * groups):
        raise ValueError(f"n_group {groups} does not cut {shape.experts} experts into equal groups of two or more")
    if not (0 < chosen <= groups and 0 < shape.top_k <= chosen * shape.experts // groups):
        raise ValueError(f"{shape.top_k} of {shape.experts} experts cannot come from {chosen} of {groups} groups")
    scale = float(config.get("routed_scaling_factor") or 1)
    return SigmoidRouter(bool(config.get("norm_topk_prob", True)), scale, groups, chosen, **options)


def with_deepseek_experts(family: str, fields: Fields, attention: Mixer, **options: Any) -> Architecture:
    """The first layers are dense. The MTP head is stored as one more layer, and is carried along untrained."""
    text, count = fields.text, fields.text["num_hidden_layers"]
    fields.require(moe_layer_freq=1)
    size, shared = text["moe_intermediate_size"], text.get("n_shared_experts") or 0
    shape = MoeShape(text["n_routed_experts"], text["num_experts_per_tok"], size, shared * size)
    names = MoeNames(shared="shared_experts")
    moe = Moe(fields.hidden_size, shape, sigmoid_router(text, shape), gates_shared=False, names=names)
    stack = [Layer(attention, moe if sparse else fields.mlp()) for sparse in sparse_layers(text)]
    drafts = (f"layers.{count + extra}" for extra in range(text.get("num_nextn_predict_layers", 1) or 0))
    additions = (Addition(Part.DRAFT, ("mtp", *drafts)),)
    problem = UNTIED_ONLY if text.get("tie_word_embeddings") else None
    return fields.architecture(family, stack, additions=additions, engine_problem=problem, **options)


def sparse_layers(config: Mapping[str, Any]) -> list[bool]:
    count, kinds = config["num_hidden_layers"], config.get("mlp_layer_types")
    if not kinds:
        return [layer >= config["first_k_dense_replace"] for layer in range(count)]
    if len(kinds) != count or not set(kinds) <= {"dense", "sparse"}:
        raise ValueError(f"mlp_layer_types must say dense or sparse for each of the {count} layers")
    sparse = [kind == "sparse" for kind in kinds]
    if sparse != [layer >= config.get("first_k_dense_replace", sparse.count(False)) for layer in range(count)]:
        raise ValueError("the dense layers of mlp_layer_types must be the first first_k_dense_replace")
    return sparse
