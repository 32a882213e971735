"""Runs in an engine of Kimi Linear, and makes its latent attention take a sync as DeepSeek's does.

After every load, SGLang derives two matrices from each `kv_b_proj`. For this family it puts them in new memory, while
captured CUDA graphs go on reading the old, and it passes over the scales of FP8 blocks.
"""

from typing import Any


def derive_expansions_in_place() -> None:
    """Call before the model is built."""
    from sglang.srt.models.deepseek_common.deepseek_weight_loader import DeepseekV2WeightLoaderMixin
    from sglang.srt.models.kimi_linear import KimiLinearForCausalLM

    def derive(self: Any) -> None:
        layers = (n for n in self.config.full_attention_layer_ids if self.start_layer <= n < self.end_layer)
        names = [f"model.layers.{n}.self_attn.kv_b_proj.weight" for n in layers]
        DeepseekV2WeightLoaderMixin.post_load_weights(self, weight_names=names)

    KimiLinearForCausalLM.post_load_weights = derive
