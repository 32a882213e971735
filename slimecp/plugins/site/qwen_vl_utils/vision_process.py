from qwen_vl_utils import extract_vision_info, fetch_image, process_vision_info

__all__ = ["extract_vision_info", "fetch_image", "process_vision_info"]
