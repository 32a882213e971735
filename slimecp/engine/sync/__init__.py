"""The weight sync from the trainer to the engines."""
