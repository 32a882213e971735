"""The critic's loss of one micro-batch, before the step's divisor."""

import torch
from torch import Tensor

from slimecp.losses.hooks import Metrics
from slimecp.losses.responses import ResponseBatch


def value_loss(batch: ResponseBatch, values: Tensor, clip: float) -> tuple[Tensor, Metrics]:
    """Moving further than `clip` from the values that the returns were made with earns nothing."""
    old, returns = batch.joined("values"), batch.joined("returns")
    assert old is not None and returns is not None
    change = values - old
    clipped = old + change.clamp(-clip, clip)
    loss = batch.total(torch.maximum((values - returns).square(), (clipped - returns).square()))
    return loss, {"loss": loss, "value_loss": loss, "value_clipfrac": batch.total((change.abs() > clip).float())}
