"""Gathers finished groups into a batch, at once or from a stream."""
