"""One episode of an agent, kept as tokens, and the samples that it becomes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimecp.agents.experts import CallExperts
from slimecp.agents.history import WRITTEN_CALLS, History, Message, reasoning_digest, reply_digest
from slimecp.agents.images import SessionImages
from slimecp.agents.token_tree import Prefix, Stretch, Tokens, TokenTree
from slimecp.agents.trajectory import sibling_of
from slimecp.routed_experts import RoutingShape
from slimecp.sample import PrefixCacheInfo, Sample, SampleStatus, SpecInfo


@dataclass(frozen=True)
class Sampled:
    """What an engine wrote after a prompt."""

    tokens: Tokens
    log_probs: NDArray[np.float64]
    finish_reason: str  # "stop" or "length"
    stop_token: int | None = None
    weight_versions: tuple[str, ...] = ()
    experts: CallExperts | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Turn:
    """A reply that the agent was shown."""

    parent: "Turn | None" = field(repr=False)  # the longest turn whose every token is at the start of this one's prompt
    end: Prefix  # the prompt and the reply
    log_probs: NDArray[np.float64]  # of the reply
    weight_versions: tuple[str, ...]
    experts: CallExperts | None
    reasoning: bytes  # its digest
    truncated: bool
    used_tool: bool
    ill_formed: bool

    @property
    def prompt_length(self) -> int:
        return self.end.length - len(self.log_probs)


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens  # an image's are negative: see `SessionImages`
    continues: Turn | None = None  # None if it was rendered anew


class Session:
    """Every turn is trained on once, in a sample that starts with the very prompt that it was sampled from."""

    def __init__(self) -> None:
        self.ran_out = False  # of tokens, in its latest call
        self.images: SessionImages | None = None  # in a job with images, from the first call on
        self._tree = TokenTree()
        self._turns: list[Turn] = []
        self._by_reply: dict[bytes, list[Turn]] = defaultdict(list)
        self._ending_in: dict[Stretch, list[Turn]] = defaultdict(list)  # the first is the turn that added the stretch
        self._failed_calls: set[bytes] = set()
        self._replies = self._sampled_tokens = 0
        self._speculation, self._prefix_cache = SpecInfo(), PrefixCacheInfo()

    @property
    def turn_count(self) -> int:
        return self._replies

    def plain(self, tokens: Tokens) -> Tokens:
        """As the model reads them."""
        return self.images.plain(tokens) if self.images else tokens

    def echoed_turn(self, messages: list[Message], history: History) -> Turn | None:
        """The turn whose call and reply these messages repeat, up to the assistant's last one."""
        if history.last_reply is None:
            return None
        echo = messages[history.last_reply]
        reasoning = reasoning_digest(echo)
        digest = reply_digest(history.digests[history.last_reply], echo, echo.get(WRITTEN_CALLS))
        turns = self._by_reply.get(digest, [])
        return next((turn for turn in reversed(turns) if reasoning in (b"", turn.reasoning)), None)

    def known_experts(self, prompt: Prompt, shape: RoutingShape) -> CallExperts:
        """What earlier calls tell of a prompt. Its last token is left to the engine, which samples there."""
        held = self._tree.find(prompt.tokens[:-1], prompt.continues.end if prompt.continues else None)
        turn = prompt.continues
        if not (turn and held.stretch is turn.end.stretch and held.length == turn.end.length):
            turn = next(iter(self._ending_in.get(held.stretch, ())), None)
        return CallExperts.inherited(turn.experts if turn else None, held.length, shape)

    def count(self, token_count: int, meta_info: Mapping[str, Any]) -> None:
        """An engine's reply, whether or not it reaches the agent."""
        self._sampled_tokens += token_count
        self._speculation.add(meta_info)
        self._prefix_cache.add(meta_info)

    def fail(self, history: History) -> None:
        """The episode is void, unless the agent asks again, with the same or more messages, and is answered."""
        self._failed_calls.add(history.digest)

    def record(self, history: History, prompt: Prompt, sampled: Sampled, reply: Message, ill_formed: bool) -> None:
        self._replies += 1
        self._failed_calls.difference_update(history.digests if self._failed_calls else ())
        self.ran_out = sampled.finish_reason == "length"
        if not len(sampled.tokens):
            return
        held = prompt.continues.end if prompt.continues else self._tree.find(prompt.tokens)
        turn = Turn(
            parent=prompt.continues or self._last_turn_within(held),
            end=self._tree.add(np.concatenate([prompt.tokens, sampled.tokens]), held),
            log_probs=sampled.log_probs,
            weight_versions=sampled.weight_versions,
            experts=sampled.experts,
            reasoning=reasoning_digest(reply),
            truncated=self.ran_out,
            used_tool="tool_calls" in reply,
            ill_formed=ill_formed,
        )
        self._turns.append(turn)
        self._by_reply[reply_digest(history.digest, reply)].append(turn)
        self._ending_in[turn.end.stretch].append(turn)

    def samples(self, base: Sample, reward: Any, metadata: Mapping[str, Any]) -> list[Sample]:
        """One for each branch, in the order in which they ended. The first also holds the episode's counts."""

        def blank() -> Sample:
            sample = sibling_of(base)
            sample.metadata, sample.train_metadata = {**(base.metadata or {}), **metadata}, base.train_metadata
            sample.reward, sample.status = reward, SampleStatus.TRUNCATED if self.ran_out else SampleStatus.COMPLETED
            return sample

        if self._failed_calls:  # the policy did not earn that reward
            void = blank()
            void.reward, void.status, void.engine_failed = None, SampleStatus.ABORTED, True
            return [void]
        trained = set[Turn]()
        samples = [_filled(blank(), path, trained) for path in self._paths()]
        if self.images:
            for sample in samples:
                self.images.fill(sample)
        if self.ran_out and not samples:  # it keeps its place in its group, as a response without room does
            empty = blank()
            empty.tokens, empty.loss_mask, empty.rollout_log_probs = [0], [], []
            empty.metadata |= {"truncated": True, "use_tool": False, "ill_formed": False}
            samples = [empty]
        for first in samples[:1]:
            first.sampled_turns, first.sampled_token_count = self._replies, self._sampled_tokens
            first.spec_info, first.prefix_cache_info = self._speculation, self._prefix_cache
        return samples

    def _last_turn_within(self, held: Prefix) -> Turn | None:
        for stretch, stop in held.backwards():
            if turns := [turn for turn in self._ending_in.get(stretch, ()) if turn.end.length <= stop]:
                return max(reversed(turns), key=lambda turn: turn.end.length)
        return None

    def _paths(self) -> Iterator[list[Turn]]:
        continued = {turn.parent for turn in self._turns}
        for last in (turn for turn in self._turns if turn not in continued):
            path = [last]
            while parent := path[-1].parent:
                path.append(parent)
            yield path[::-1]


def _filled(sample: Sample, path: list[Turn], trained: set[Turn]) -> Sample:
    """Adds the turns that it trains on to `trained`. Those that are there already are only context."""
    last, start = path[-1], path[0].prompt_length
    mask, log_probs = np.zeros(last.end.length, np.int8), np.zeros(last.end.length)
    for turn in path:
        if turn not in trained:
            trained.add(turn)
            reply = slice(turn.prompt_length, turn.end.length)
            mask[reply], log_probs[reply] = 1, turn.log_probs
            sample.weight_versions += turn.weight_versions
    sample.tokens, sample.response_length = last.end.tokens().tolist(), last.end.length - start
    sample.loss_mask, sample.rollout_log_probs = mask[start:].tolist(), log_probs[start:].tolist()
    sample.rollout_routed_experts = last.experts.rows() if last.experts else None
    sample.status = SampleStatus.TRUNCATED if last.truncated else sample.status
    sample.metadata |= {
        "truncated": last.truncated,
        "use_tool": any(turn.used_tool for turn in path),
        "ill_formed": any(turn.ill_formed for turn in path),
    }
    return sample
