"""From finished samples to each data-parallel rank's micro-batches."""

from slimecp.packing.sequences import to_sequences
from slimecp.packing.steps import pack_rollout, pack_validation

__all__ = ["pack_rollout", "pack_validation", "to_sequences"]
