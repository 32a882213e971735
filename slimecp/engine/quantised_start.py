"""Lets an engine start in block FP8 from a checkpoint that is not: each matrix is quantised as SGLang reads it.

SGLang's own way uses other scales, and rearranges the weights so that no sync can replace them. This way an engine has
the bytes that the trainer would send, and also has a draft head that is not trained and weights with no trainer at all.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from slimecp.blocks.fp8 import BLOCK, SCALE_SUFFIX
from slimecp.engine.command import QUANTISER_VARIABLE
from slimecp.ops.fp8 import CODES, bands
from slimecp.weights.fp8 import Fp8Format, is_blackwell, usual_format


def quantise_while_loading() -> None:
    from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
    from sglang.srt.model_loader.loader import DefaultModelLoader

    load = DefaultModelLoader.load_weights_only

    def load_quantised(model: Any, weights: Iterable[tuple[str, Tensor]], device: torch.device) -> None:
        if getattr(model, "quant_config", None):  # a draft model of the user's may be left as it is
            blackwell = is_blackwell(device.type, get_fp8_gemm_runner_backend().value)
            weights = _quantised(weights, usual_format(blackwell, os.environ[QUANTISER_VARIABLE]), device)
        load(model, weights, device)

    DefaultModelLoader.load_weights_only = staticmethod(load_quantised)


def _quantised(
    weights: Iterable[tuple[str, Tensor]], fp8: Fp8Format, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    dtype = torch.get_default_dtype()  # the model's, while it loads. The trainer rounds to it too
    for name, tensor in weights:
        if tensor.dtype == CODES or not fp8.quantises(name):
            yield name, tensor
            continue
        # In bands, and back to the host: what is allocated during loading stays in the pool of the weights.
        matrix, codes, scales = tensor.flatten(0, -2), [], []
        for rows, _ in bands(matrix):
            band_codes, band_scales = fp8.quantised(name, matrix[rows].to(device, dtype))
            codes.append(band_codes.cpu())
            scales.append(band_scales.cpu())
        yield name, torch.cat(codes).view(tensor.shape)
        yield name + SCALE_SUFFIX, torch.cat(scales).view(*tensor.shape[:-2], -1, tensor.shape[-1] // BLOCK)
