from slimecp.data.tokenizer import load_processor, load_tokenizer
from slimecp.plugins.images import build_processor_kwargs, encode_image_for_rollout_engine, process_vision_info

__all__ = [
    "build_processor_kwargs",
    "encode_image_for_rollout_engine",
    "load_processor",
    "load_tokenizer",
    "process_vision_info",
]
