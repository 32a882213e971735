"""RetNet, with the field names, defaults and tensor names of Microsoft's torchscale."""

from typing import Any

from slimecp.blocks import Architecture, Layer, Mlp, Retention, TensorNames
from slimecp.families.fields import refuse_others

_DEFAULTS: dict[str, Any] = {
    "decoder_embed_dim": 768,
    "decoder_value_embed_dim": 1280,
    "decoder_ffn_embed_dim": 1280,
    "decoder_retention_heads": 3,
    "decoder_layers": 12,
    "activation_fn": "gelu",
    "no_scale_embedding": True,
    "share_decoder_input_output_embed": False,
    "layernorm_eps": 1e-6,
    "max_target_positions": 1024,
}
_UNSUPPORTED = (
    *("dropout", "activation_dropout", "drop_path_rate", "deepnorm", "layernorm_embedding", "moe_freq", "multiway"),
    *("no_output_layer", "quantization_config"),
)
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "swish": "silu"}
_NAMES = TensorNames(
    embedding="embed_tokens.weight",
    layer="layers.{}.",
    norms=("retention_layer_norm.weight", "final_layer_norm.weight"),
    final_norm="layer_norm.weight",
    output="output_projection.weight",
)


def retnet(config: dict[str, Any]) -> Architecture:
    config = _DEFAULTS | config
    refuse_others(config, **dict.fromkeys(_UNSUPPORTED))
    if not config.get("subln", True):  # which otherwise turns this on
        refuse_others(config, decoder_normalize_before=True)
    for key in (*(key for key in _DEFAULTS if key.startswith("decoder_")), "vocab_size"):
        if type(config[key]) is not int or config[key] < 1:
            raise ValueError(f"{key} must be a positive whole number, not {config[key]!r}")
    if (activation := config["activation_fn"]) not in _ACTIVATIONS:
        raise ValueError(f"activation_fn={activation!r} is not supported; choose from {', '.join(_ACTIVATIONS)}")
    hidden, values, heads = (config[f"decoder_{key}"] for key in ("embed_dim", "value_embed_dim", "retention_heads"))
    if hidden % (2 * heads):
        raise ValueError(f"decoder_embed_dim {hidden} does not give {heads} decoder_retention_heads of an even size")
    if values % heads:
        raise ValueError(f"decoder_value_embed_dim {values} is not a multiple of decoder_retention_heads {heads}")

    retention = Retention(hidden, heads, hidden // heads, values // heads)
    mlp = Mlp(hidden, config["decoder_ffn_embed_dim"], ("ffn.fc1", "ffn.gate", "ffn.fc2"), _ACTIVATIONS[activation])
    return Architecture(
        family="retnet",
        model_type=config["model_type"],
        vocab_size=config["vocab_size"],
        hidden_size=hidden,
        stack=(Layer(retention, mlp),) * config["decoder_layers"],
        norm_eps=config["layernorm_eps"],
        tied_embeddings=bool(config["share_decoder_input_output_embed"]),
        max_positions=config["max_target_positions"],
        rope={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0},
        names=_NAMES,
        embedding_scale=1.0 if config["no_scale_embedding"] else hidden**0.5,
        initial_deviation=config.get("initializer_range", hidden**-0.5),
        buffers={
            "retnet_rel_pos.angle": tuple(frequency for frequency in retention.frequencies for _ in range(2)),
            "retnet_rel_pos.decay": retention.log_decays,
        },
        engine_problem="SGLang has no RetNet",
    )
