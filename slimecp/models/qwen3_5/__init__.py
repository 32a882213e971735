"""Qwen3.5: Gated DeltaNet and gated attention layers, with dense or mixture-of-experts feed-forward blocks."""
