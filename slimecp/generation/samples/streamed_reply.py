"""Asks SGLang for a reply as a stream, so that what was generated is not lost with the connection."""

import json
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp

from slimecp.generation import http
from slimecp.generation.window import no_room_reply

logger = logging.getLogger(__name__)


async def post_streaming(
    url: str, payload: Any, headers: Mapping[str, str] | None, is_aborting: Callable[[], bool]
) -> Any:
    """What `post` would return. A stream that breaks outside an abort is asked for again, with `post`'s retries."""
    if (payload := http.fitted(url, payload)) is None:
        return no_room_reply()
    latest: deque[bytes] = deque(maxlen=2)  # each chunk repeats all before it; an abort's may be empty
    try:
        await _read_chunks(url, payload | {"stream": True}, headers, latest, is_aborting)
    except (aiohttp.ClientError, TimeoutError) as error:
        logger.info("A stream from %s broke: %s", url, http.describe_failure(error))
    chunks = [chunk for chunk in map(json.loads, latest) if "meta_info" in chunk]
    finish = chunks[-1]["meta_info"].get("finish_reason") if chunks else None
    if not finish and not is_aborting():
        return await http.post(url, payload, headers=headers)
    reply = max(
        reversed(chunks),
        key=lambda chunk: len(chunk["meta_info"].get("output_token_logprobs") or ()),
        default=no_room_reply(),
    )
    reply = reply | {"meta_info": reply["meta_info"] | {"finish_reason": finish or {"type": "abort"}}}
    http.note_reply(url, payload, reply)
    return reply


async def _read_chunks(
    url: str, payload: Any, headers: Mapping[str, str] | None, latest: deque[bytes], is_aborting: Callable[[], bool]
) -> None:
    timeout = aiohttp.ClientTimeout(total=http.policy.deadline_seconds, sock_connect=60)
    async with (
        aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
        session.post(url, json=payload, headers=http.with_key(url, headers)) as response,
    ):
        unfinished = b""
        async for block in response.content.iter_any():  # a line may be far longer than aiohttp's limit on one
            *lines, unfinished = (unfinished + block).split(b"\n")
            latest.extend(line[5:] for line in lines if line.startswith(b"data:") and line[5:].strip() != b"[DONE]")
            if is_aborting():
                return
