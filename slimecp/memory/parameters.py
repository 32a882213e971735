"""Parameter counts, read from the weight table that the trainer itself is built from."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slimecp.blocks import Architecture, Layer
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
        distinct = tuple(dict.fromkeys(model.stack))
        self._sizes: dict[Layer, Counter[Split]] = {layer: Counter() for layer in distinct}
        self._largest: Counter[Split] = Counter()
        for entry in weight_table(replace(model, stack=distinct)):
            if entry.layer is not None:
                size = math.prod(entry.local_shape(1))
                self._sizes[distinct[entry.layer]][entry.split] += size
                self._largest[entry.split] = max(self._largest[entry.split], size)
        self.largest_experts = self._largest[Split.EXPERTS]  # one projection of all the experts of a layer
        self.embedding = model.vocab_size * model.hidden_size
        layers = sum(self._sizes[layer].total() for layer in model.stack)
        self.total = layers + self.embedding * (1 if model.tied_embeddings else 2)

    def of_stage(self, rank: RankShape, kinds: Sequence[Layer | str], first: bool, last: bool) -> StageParameters:
        """`kinds` are the stage's layers, or the kinds of their mixers."""
        ranks = {Split.NONE: 1, Split.ROWS: rank.tp, Split.COLUMNS: rank.tp, Split.EXPERTS: rank.ep}
        held: Counter[Split] = Counter()
        for layer, sizes in self._sizes.items():
            count = kinds.count(layer.mixer.kind if kinds and isinstance(kinds[0], str) else layer)
            for split, size in sizes.items():
                held[split] += count * size // ranks[split]
        vocabularies = (first or last) if self._model.tied_embeddings else first + last
        embedding = rank.vocabulary * self._model.hidden_size if vocabularies else 0
        experts = held.pop(Split.EXPERTS, 0)
        largest = max(embedding, *(size // ranks[split] for split, size in self._largest.items()))
        return StageParameters(held.total() + vocabularies * embedding, experts, largest)
