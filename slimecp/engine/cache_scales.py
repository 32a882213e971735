"""Keeps the scales of an FP8 engine's keys and values through a release of its memory.

With FP8 weights, SGLang gives each attention layer two, as parameters that no sync sets and no checksum covers. After
every update it reads them again, and would take whatever the new memory holds.
"""

from typing import Any


def keep_cache_scales() -> None:
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod

    read = BaseKVCacheMethod.process_weights_after_loading

    def read_once(method: Any, layer: Any) -> None:
        if layer.k_scale_float is None:
            read(method, layer)
        else:
            layer.k_scale.fill_(layer.k_scale_float)
            layer.v_scale.fill_(layer.v_scale_float)

    BaseKVCacheMethod.process_weights_after_loading = read_once
