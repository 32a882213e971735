"""The Gated DeltaNet mixer is in `slimecp.models.gated_delta_net`."""

from slimecp.models.gated_delta_net import GatedDeltaNet

__all__ = ["GatedDeltaNet"]
