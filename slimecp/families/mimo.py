"""Xiaomi's MiMo-7B: Qwen2, with an MTP head of its own form."""

from typing import Any

from slimecp.blocks import Addition, Architecture, Layer
from slimecp.blocks.architecture import MtpForm
from slimecp.blocks.table import Part
from slimecp.families.fields import Fields

_HEAD = "model.mtp_layers.0."
_FORM = MtpForm(
    embedding_norm=f"{_HEAD}token_layernorm",
    hidden_norm=f"{_HEAD}hidden_layernorm",
    joining=f"{_HEAD}input_proj",
    layer=_HEAD,
    final_norm=f"{_HEAD}final_layernorm",
    hidden_first=True,
    blanks_first_embedding=True,
)


def mimo(config: dict[str, Any]) -> Architecture:
    fields = Fields(config)
    fields.require(head_dim=fields.hidden_size // config["num_attention_heads"])  # SGLang's layers assume it
    layer = Layer(fields.attention(qkv_bias=True), fields.mlp())
    stack, additions = [layer] * config["num_hidden_layers"], (Addition(Part.DRAFT, ("mtp", "mtp_layers")),)
    has_head = config.get("num_nextn_predict_layers") != 0
    return fields.architecture(
        "mimo", stack, additions=additions, mtp_layer=layer if has_head else None, mtp_form=_FORM
    )
