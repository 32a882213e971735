"""Rests the prompts that the policy has lately always solved: each costs a group of samples and teaches nothing."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from numbers import Real

from slimecp.sample import Group, flatten


class SolvedPrompts:
    def __init__(self, args: Namespace) -> None:
        self._args = args
        # By prompt: its solved groups in a row, the turns that it still rests, and its last group's tokens.
        self.records: dict[str, list[int]] = {}
        self._saved = Counter[str]()

    def note(self, group: Group) -> None:
        samples = list(flatten(group))
        if samples[0].source_row is None:
            return
        key = _key(samples[0].source, samples[0].source_row)
        if not all(self._is_solved(sample.metadata.get("raw_reward", sample.reward)) for sample in samples):
            self.records.pop(key, None)
            return
        streak = self.records.get(key, [0])[0] + 1
        rest = self._args.skip_solved_epochs * (streak >= self._args.skip_solved_after)
        self.records[key] = [streak, rest, sum(sample.effective_response_length for sample in samples)]

    def skips(self, source: str | None, row: int) -> bool:
        """Asked once at each of a prompt's turns."""
        record = self.records.get(_key(source, row))
        if not (record and record[1]):
            return False
        record[1] -= 1
        self._saved.update(prompts=1, tokens=record[2])
        return True

    def take_metrics(self) -> dict[str, float]:
        saved, self._saved = self._saved, Counter()
        return {f"rollout/skipped_{name}": saved[name] for name in ("prompts", "tokens")}

    def _is_solved(self, reward: object) -> bool:
        value = reward.get(self._args.reward_key) if isinstance(reward, Mapping) else reward
        return isinstance(value, Real) and bool(value >= self._args.solved_reward)


def _key(source: str | None, row: int) -> str:
    return f"{source or ''}:{row}"
