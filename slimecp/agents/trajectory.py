"""slime's way from an agent's calls to samples, for plugins that record their own turns. Adapters use `session`.

An agent sends text, and may retry, branch or rewrite its history. Messages decide which calls belong to one path, and
tokens decide which of a path's calls can share a sample.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slimecp.agents.history import Message
from slimecp.agents.token_tree import Prefix, Tokens, TokenTree, as_tokens
from slimecp.sample import Sample, SampleStatus

_FORK_THRESHOLD_TOKENS = 1024


@dataclass(frozen=True)
class TurnRecord:
    """One call of the engine."""

    prompt_ids: list[int]
    output_ids: list[int]
    finish_reason: str
    output_log_probs: list[float] = field(default_factory=list)
    ill_formed: bool = False
    weight_versions: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Turn:
    prompt: Prefix
    output: list[int]
    log_probs: list[float]
    weight_versions: list[str]
    truncated: bool
    ill_formed: bool
    metadata: dict[str, Any]


@dataclass(eq=False)
class _Node:
    message: Message
    turn: _Turn | None = None  # None for a message that the agent wrote
    children: list["_Node"] = field(default_factory=list)

    def add(self, message: Message, turn: _Turn | None = None) -> "_Node":
        self.children.append(_Node(copy.deepcopy(message), turn))
        return self.children[-1]


@dataclass
class _Session:
    root: _Node = field(default_factory=lambda: _Node({}))
    prompts: TokenTree = field(default_factory=TokenTree)
    turn_count: int = 0


class _Draft:
    """The tokens of one sample so far."""

    def __init__(self, prompt: Tokens) -> None:
        self.tokens, self.prompt_length = prompt, len(prompt)
        self.mask: list[int] = []
        self.log_probs: list[float] = []
        self.weight_versions: list[str] = []
        self._last_response_start, self._versions_before_it = len(prompt), 0

    def continue_with(self, prompt: Tokens, may_replace: bool) -> bool:
        """False if the prompt does not continue these tokens."""
        kept = len(self.tokens)
        if not np.array_equal(prompt[:kept], self.tokens):
            # The template rendered the last response otherwise than it was sampled, so it is only context now.
            kept = self._last_response_start
            if not (may_replace and np.array_equal(prompt[:kept], self.tokens[:kept])):
                return False
            del self.weight_versions[self._versions_before_it :]
        self.mask[kept - self.prompt_length :] = [0] * (len(prompt) - kept)
        self.log_probs[kept - self.prompt_length :] = [0.0] * (len(prompt) - kept)
        self.tokens = prompt
        return True

    def append(self, turn: _Turn, trained: bool) -> None:
        self._last_response_start, self._versions_before_it = len(self.tokens), len(self.weight_versions)
        self.tokens = np.concatenate([self.tokens, as_tokens(turn.output)])
        self.mask += [int(trained)] * len(turn.output)
        self.log_probs += turn.log_probs if trained and turn.log_probs else [0.0] * len(turn.output)
        self.weight_versions += turn.weight_versions if trained else []


class TrajectoryManager:
    """A response of under `fork_threshold_tokens` may cost the one before it its training, to save a sample."""

    def __init__(self, *, fork_threshold_tokens: int | None = None) -> None:
        self._threshold = _FORK_THRESHOLD_TOKENS if fork_threshold_tokens is None else fork_threshold_tokens
        self._sessions: dict[str, _Session] = {}

    def has_session(self, sid: str) -> bool:
        return sid in self._sessions

    def turn_count(self, sid: str) -> int:
        session = self._sessions.get(sid)
        return session.turn_count if session else 0

    def drop_session(self, sid: str) -> None:
        self._sessions.pop(sid, None)

    def record_turn(
        self,
        sid: str,
        *,
        turn: TurnRecord,
        prompt_messages: Sequence[Message],
        response_message: Message | None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not prompt_messages:
            return
        if len(turn.output_log_probs) not in (0, len(turn.output_ids)):  # slime's contract names this exception
            raise AssertionError(f"{len(turn.output_log_probs)} output_log_probs for {len(turn.output_ids)} output_ids")
        session = self._sessions.setdefault(sid, _Session())
        node, matching = session.root, True
        for message in prompt_messages:
            child = next((child for child in node.children if child.message == message), None) if matching else None
            if child is None and matching:
                child, matching = self._rewritten(node, message), False
            node = child or node.add(message)
        kept = _Turn(
            session.prompts.add(as_tokens(turn.prompt_ids)),
            list(turn.output_ids),
            list(turn.output_log_probs),
            list(turn.weight_versions),
            turn.finish_reason == "length",
            turn.ill_formed,
            dict(metadata or {}),
        )
        node.add(response_message or {"role": "assistant", "content": ""}, kept)
        session.turn_count += 1

    def get_trajectory(
        self,
        sid: str,
        *,
        base_sample: Sample,
        reward: Any = 0.0,
        extra_metadata: Mapping[str, Any] | None = None,
        max_sample_tokens: int = 0,
    ) -> list[Sample]:
        """Consumes the session. Each turn is trained on at most once, and each sample gets the whole reward."""
        session = self._sessions.pop(sid, None)
        samples, trained = [], set[_Turn]()
        for path in _paths(session.root) if session else ():
            turns = [node.turn for node in path if node.turn]
            metadata = dict(extra_metadata or {}) | {
                "truncated": turns[-1].truncated,
                "use_tool": any(node.turn and node.message.get("tool_calls") for node in path),
                "ill_formed": any(turn.ill_formed for turn in turns),
            }
            for draft in self._drafts(turns, trained):
                if sample := _as_sample(draft, max_sample_tokens, base_sample):
                    sample.reward, sample.metadata = reward, dict(metadata)
                    samples.append(sample)
        return samples

    def _rewritten(self, parent: _Node, message: Message) -> _Node | None:
        """An agent that tidies a short reply before sending it back has not branched."""
        replies = [child for child in parent.children if child.message.get("role") == "assistant"]
        if message.get("role") != "assistant" or len(replies) != 1:
            return None
        (reply,) = replies
        if reply.children or reply.turn is None or len(reply.turn.output) >= self._threshold:
            return None
        reply.message, reply.turn = copy.deepcopy(message), None
        return reply

    def _drafts(self, turns: Sequence[_Turn], trained: set[_Turn]) -> list[_Draft]:
        drafts: list[_Draft] = []
        for turn in turns:
            prompt = turn.prompt.tokens()
            if not (drafts and drafts[-1].continue_with(prompt, may_replace=len(turn.output) < self._threshold)):
                drafts.append(_Draft(prompt))
            drafts[-1].append(turn, trained=turn not in trained)
            trained.add(turn)
        return drafts


def _paths(root: _Node) -> Iterator[list[_Node]]:
    """From the root to each leaf, depth first and oldest first. A session may be deeper than Python's stack."""
    path: list[_Node] = []
    pending = [(child, 0) for child in reversed(root.children)]
    while pending:
        node, depth = pending.pop()
        path[depth:] = [node]
        pending += [(child, depth + 1) for child in reversed(node.children)]
        if not node.children:
            yield list(path)


def _as_sample(draft: _Draft, max_tokens: int, base: Sample) -> Sample | None:
    """None if nothing is left to train on once it is cut."""
    tokens = draft.tokens[: max_tokens or None]
    length = max(0, len(tokens) - draft.prompt_length)
    if not any(draft.mask[:length]):
        return None
    sample = sibling_of(base)
    sample.tokens, sample.response_length, sample.status = tokens.tolist(), length, SampleStatus.COMPLETED
    sample.loss_mask, sample.rollout_log_probs = draft.mask[:length], draft.log_probs[:length]
    sample.weight_versions = draft.weight_versions
    return sample


def sibling_of(base: Sample) -> Sample:
    return Sample(
        index=base.index,
        group_index=base.group_index,
        rollout_id=base.index if base.rollout_id is None else base.rollout_id,
        prompt=base.prompt,
        label=base.label,
        custom_rm_path=base.custom_rm_path,
    )
