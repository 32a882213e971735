"""Moves weights between Hugging Face tensors and each rank's parameters, following one table."""
