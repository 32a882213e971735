from slimecp.data.tokenizer import load_tokenizer
from slimecp.plugins.images import build_processor_kwargs, encode_image_for_rollout_engine
from slimecp.plugins.library.datasets import load_processor

__all__ = ["build_processor_kwargs", "encode_image_for_rollout_engine", "load_processor", "load_tokenizer"]
