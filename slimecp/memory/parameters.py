"""Parameter counts, read from the weight table that the trainer itself is built from."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from slimecp.config import Architecture
from slimecp.memory.shapes import RankShape
from slimecp.models.tables import weight_table
from slimecp.weights.table import Split


@dataclass(frozen=True)
class StageParameters:
    dense: int  # on one rank; their optimizer state is sharded over DP x CP
    experts: int  # theirs over the ranks that hold the same experts
    largest: int  # the largest single parameter

    @property
    def total(self) -> int:
        return self.dense + self.experts


class ParameterCounts:
    def __init__(self, model: Architecture) -> None:
        self._model = model
        kinds = tuple(dict.fromkeys(model.layer_types))
        self._sizes: dict[str, Counter[Split]] = {kind: Counter() for kind in kinds}
        self._largest: Counter[Split] = Counter()
        for entry in weight_table(replace(model, layer_types=kinds)):
            if entry.layer is not None:
                size = math.prod(entry.local_shape(1))
                self._sizes[kinds[entry.layer]][entry.split] += size
                self._largest[entry.split] = max(self._largest[entry.split], size)
        self.largest_experts = self._largest[Split.EXPERTS]  # one projection of all the experts of a layer
        self.embedding = model.vocab_size * model.hidden_size
        layers = sum(self._sizes[kind].total() for kind in model.layer_types)
        self.total = layers + self.embedding * (1 if model.tied_embeddings else 2)

    def of_stage(self, rank: RankShape, kinds: tuple[str, ...], first: bool, last: bool) -> StageParameters:
        ranks = {Split.NONE: 1, Split.ROWS: rank.tp, Split.COLUMNS: rank.tp, Split.EXPERTS: rank.ep}
        held: Counter[Split] = Counter()
        for kind, sizes in self._sizes.items():
            for split, size in sizes.items():
                held[split] += kinds.count(kind) * size // ranks[split]
        vocabularies = (first or last) if self._model.tied_embeddings else first + last
        embedding = rank.vocabulary * self._model.hidden_size if vocabularies else 0
        experts = held.pop(Split.EXPERTS, 0)
        largest = max(embedding, *(size // ranks[split] for split, size in self._largest.items()))
        return StageParameters(held.total() + vocabularies * embedding, experts, largest)
