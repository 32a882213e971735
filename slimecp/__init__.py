"""RL post-training of hybrid language models at very long context."""

__version__ = "0.1.0"
