"""Serves several sets of prompts in given proportions."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from slimecp.config.sections.generation import PromptSet
from slimecp.data.prompt_stream import Position, PromptStream
from slimecp.data.prompts import Prompt
from slimecp.errors import UsageError


class MixedStream(PromptStream):
    """Each set goes through epochs of its own. The position's own epoch counts as many prompts as all sets hold."""

    def __init__(self, sets: Sequence[tuple[PromptSet, Sequence[Prompt]]], shuffle_seed: int | None) -> None:
        super().__init__([prompt for _, prompts in sets for prompt in prompts])
        self.streams = {each.name: PromptStream(prompts, shuffle_seed, each) for each, prompts in sets}
        self._weights = {each.name: each.weight or len(prompts) for each, prompts in sets}

    def hold_out(self, count: int) -> list[Prompt]:
        """Each set gives its share."""
        ends = accumulate((len(stream.prompts) for stream in self.streams.values()), initial=0)
        shares = [last - first for first, last in pairwise(end * count // len(self.prompts) for end in ends)]
        pairs = list(zip(self.streams.items(), shares, strict=True))
        if emptied := [name for (name, stream), share in pairs if share >= len(stream.prompts)]:
            raise UsageError(f"--val-size leaves no row of the set {emptied[0]!r} to train on")
        held = [prompt for (_, stream), share in pairs if share for prompt in stream.hold_out(share)]
        self.prompts = [prompt for stream in self.streams.values() for prompt in stream.prompts]
        return held

    def next_prompt(self) -> tuple[Prompt, PromptSet | None]:
        """The set that is owed the most has its turn, so no stretch of draws strays from the weights."""
        self._advance()
        total = sum(self._weights.values())
        positions = {name: self.position.sets.setdefault(name, Position()) for name in self.streams}
        for name, position in positions.items():
            position.credit += self._weights[name] / total
        name = max(positions, key=lambda name: positions[name].credit)
        positions[name].credit -= 1
        stream = self.streams[name]
        stream.position, stream.solved = positions[name], self.solved
        return stream.next_prompt()
