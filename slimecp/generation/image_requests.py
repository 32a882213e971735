"""What `post` does about a request's images, before it is sent and once it is answered."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from slimecp.errors import JobError
from slimecp.images.format import TAG, Marks
from slimecp.images.requests import StrayPlaceholder, mended

logger = logging.getLogger(__name__)

_REFUSAL_OF_TAG = "image placeholders but"  # SGLang decodes the ids, and counts that word as one


def sendable(payload: Any, marks: Marks | None) -> Any | None:
    """None if the episode ends here, as one does that has no room left. Raises ValueError for a plugin's mistake."""
    try:
        return mended(payload, marks) if isinstance(payload, Mapping) else payload
    except StrayPlaceholder as stray:
        _warn(str(stray))
        return None


def ends_episode(payload: Any, failure: str) -> bool:
    if ends := _REFUSAL_OF_TAG in failure and bool(payload.get("image_data")):
        _warn(f"beside its images, the prompt has the word {TAG}")
    return ends


def check_expansion(given: Any, sent: Any, reply: Any) -> None:
    """The engine must have put back the placeholders that were taken out."""
    if sent is given or not isinstance(reply, Mapping) or not sent.get("image_data") or sent.get("input_ids") is None:
        return
    read, wanted = (reply.get("meta_info") or {}).get("prompt_tokens"), len(given["input_ids"])
    if read and len(sent["input_ids"]) < wanted != read:
        raise JobError(
            f"the engine read {read} tokens where the request has {wanted}, so it sized the images otherwise. Its "
            "processor must have the settings of --hf-checkpoint's, and get the images that the tokens were made for"
        )


@functools.cache
def _warn(cause: str) -> None:
    logger.warning("An episode ends where no engine can read it, and counts as truncated: %s", cause)
