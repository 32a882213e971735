"""slime's image helpers can be imported, so a plugin that needs them only for some tasks still runs on text."""

from typing import Any, NoReturn

from slimecp.errors import UsageError


def build_processor_kwargs(multimodal_inputs: Any = None) -> NoReturn:
    raise UsageError("build_processor_kwargs is refused: slimecp trains on text only")


def encode_image_for_rollout_engine(image: Any) -> NoReturn:
    raise UsageError("encode_image_for_rollout_engine is refused: slimecp trains on text only")
