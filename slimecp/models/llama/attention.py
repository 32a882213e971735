"""Attention, which all families share, is in `slimecp.models.attention`."""

from slimecp.models.attention import Attention

__all__ = ["Attention"]
