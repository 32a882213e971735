"""Proves, before any worker starts, that a teacher reads token ids as the student does."""

import asyncio
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import aiohttp

from slimecp.blocks.model_table import policy_table
from slimecp.config import Config
from slimecp.config.sections.distillation import TEACHER_POST_PROCESS, TEACHER_REWARD
from slimecp.data.settings import tokenizer_of
from slimecp.data.tokenizer import Tokenizer, checkpoint_tokenizer
from slimecp.errors import UsageError
from slimecp.generation import http
from slimecp.generation.distillation import scoring_request, teacher_urls
from slimecp.weights.check import check_model
from slimecp.weights.teacher import check_same_architecture, find_teacher, model_folder

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 512  # spread evenly over the vocabulary
_PROBE_SECONDS = 600.0
_SHARED_TOKENIZER = "Distillation compares the two token by token, so they must share a tokenizer"


def check_teachers(config: Config, args: Namespace) -> None:
    if source := find_teacher(config):
        folder = model_folder(source)
        _check_tokenizer_files("--opd-teacher-load", args.opd_teacher_load, folder, args)
        if folder:
            check_same_architecture(folder, config.model_dir, config.architecture.tower is not None)
        check_model(config, source, policy_table(config.architecture))
    asks_servers = args.custom_rm_path in TEACHER_REWARD or args.custom_reward_post_process_path in TEACHER_POST_PROCESS
    if asks_servers and not config.debug.load_debug_rollout_data:
        for name, url in teacher_urls(args).items():
            flag = "--rm-url" if url == args.rm_url else f"--opd-teacher-urls {name}"
            if model := config.fleets.frozen.get(url):
                _check_tokenizer_files(flag, url, model.folder, args)
            else:
                _check_server(flag, url, tokenizer_of(args))


def _check_tokenizer_files(flag: str, name: str, folder: Path | None, args: Namespace) -> None:
    if folder is None or not any(folder.glob("tokenizer*")):
        logger.warning("%s comes without a tokenizer; it is taken to be the student's", flag)
        return
    try:
        teacher = checkpoint_tokenizer(str(folder), args.trust_remote_code).get_vocab()
    except UsageError as error:
        raise UsageError(str(error).replace("--hf-checkpoint", flag, 1)) from None
    student = tokenizer_of(args)
    # One of a base model and its chat model may have added tokens at ids that the other leaves unused.
    spare = student.added_tokens_decoder.keys() - teacher.values()
    for token, number in sorted(student.get_vocab().items(), key=lambda pair: pair[1]):
        if teacher.get(token, number if number in spare else None) != number:
            theirs = f"token {teacher[token]}" if token in teacher else "no token"
            raise UsageError(
                f"{flag} {name} has another tokenizer: {token!r} is token {number} for "
                f"the student, and {theirs} for the teacher. {_SHARED_TOKENIZER}"
            )


def _check_server(flag: str, url: str, student: Tokenizer) -> None:
    """Sends text, since an id beyond a teacher's vocabulary can bring its server down."""
    added = student.added_tokens_decoder
    ordinary = sorted(set(student.get_vocab().values()) - added.keys())
    pieces = student.batch_decode([[number] for number in ordinary[:: max(1, len(ordinary) // _PROBE_TOKENS)]])
    text = "".join(piece for piece in pieces if piece.isprintable() and "\ufffd" not in piece)
    text += student.eos_token or ""
    try:
        reply: Any = asyncio.run(http.request(url, scoring_request(1.0) | {"text": text}, _PROBE_SECONDS))
        theirs = [item[1] for item in reply["meta_info"]["input_token_logprobs"]]
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError) as error:
        unreachable = isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL | TimeoutError)
        if unreachable or getattr(error, "status", None) in (401, 403, 404, 405):
            raise UsageError(
                f"{flag}: no teacher answers there ({http.describe_failure(error)}). "
                "Start its SGLang server first, and give the address of /generate"
            ) from None
        theirs = []
    ours = student.encode(text, add_special_tokens=False)
    if not theirs:
        logger.warning("%s: the teacher does not tokenise text; its tokenizer is taken to be the student's", flag)
    elif ours not in (theirs, theirs[1:], theirs[:-1], theirs[1:-1]):  # it may put its own marks around the text
        raise UsageError(
            f"{flag}: the teacher has another tokenizer: it reads a test text as {theirs[:6]}... "
            f"({len(theirs)} tokens), and the student as {ours[:6]}... ({len(ours)}). {_SHARED_TOKENIZER}"
        )
