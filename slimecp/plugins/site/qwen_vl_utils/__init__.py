"""Stands in for that package, which would fetch any address that a tool's message gives."""

from slimecp.plugins.images import extract_vision_info, fetch_image
from slimecp.plugins.images import vision_inputs as process_vision_info

__all__ = ["extract_vision_info", "fetch_image", "process_vision_info"]
