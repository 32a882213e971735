"""Llama, and the dense Qwen2 and Qwen3, which add projection biases and query and key norms."""
