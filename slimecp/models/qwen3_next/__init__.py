"""Qwen3-Next: the layers of Qwen3.5, with the GDN input projections fused differently on disk."""
