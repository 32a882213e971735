"""Parameter counts, read from the weight table that the trainer itself is built from."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from slimecp.blocks import Architecture, Layer
from slimecp.blocks.lora import adapter_table, plan_adapters
from slimecp.blocks.model_table import EMBEDDING_PARAMETER, OUTPUT_PARAMETER, weight_table
from slimecp.blocks.patterns import ParameterKey
from slimecp.blocks.table import Entry, Part, Split
from slimecp.config import Config
from slimecp.config.freezing import frozen_parameters
from slimecp.planner.shapes import RankShape


@dataclass(frozen=True)
class StageParameters:
    dense: int  # on one rank; their optimizer state is sharded over DP x CP
    experts: int  # theirs over the ranks that hold the same experts
    largest: int  # the largest single parameter

    @property
    def total(self) -> int:
        return self.dense + self.experts


class ParameterCounts:
    def __init__(
        self, model: Architecture, frozen: Collection[ParameterKey] = (), adapters: Sequence[Entry] = ()
    ) -> None:
        self._model, self._frozen = model, frozen
        distinct = tuple(dict.fromkeys(model.stack))
        self._sizes: dict[Layer, Counter[Split]] = {layer: Counter() for layer in distinct}
        self._largest: Counter[Split] = Counter()
        self._frozen_sizes: defaultdict[int, Counter[Split]] = defaultdict(Counter)  # by layer
        table = weight_table(replace(model, stack=distinct))
        self._added = [entry for entry in table if entry.part in (Part.TOWER, Part.DRAFT)]
        for entry in table:
            if entry.layer is not None:
                size = math.prod(entry.local_shape(1))
                self._sizes[distinct[entry.layer]][entry.split] += size
                self._largest[entry.split] = max(self._largest[entry.split], size)
                for number, layer in enumerate(model.stack if frozen else ()):
                    if (number, entry.parameter) in frozen and layer == distinct[entry.layer]:
                        self._frozen_sizes[number][entry.split] += size
        self._adapter_sizes: defaultdict[int | None, Counter[Split]] = defaultdict(Counter)  # by layer
        for entry in adapters:
            self._adapter_sizes[entry.layer][entry.split] += math.prod(entry.local_shape(1))
        trained = (*adapters, *(each for each in self._added if (None, each.parameter) not in frozen))
        self.trains_tower = any(entry.part is Part.TOWER for entry in trained)
        self.largest_experts = self._largest[Split.EXPERTS]  # one projection of all the experts of a layer
        self.embedding = model.vocab_size * model.hidden_size
        layers = sum(self._sizes[layer].total() for layer in model.stack)
        added = sum(math.prod(entry.local_shape(1)) for entry in self._added)
        self.total = layers + added + self.embedding * (1 if model.tied_embeddings else 2)

    @classmethod
    def of(cls, config: Config) -> "ParameterCounts":
        model, lora = config.architecture, config.lora.settings
        return cls(model, frozen_parameters(config), adapter_table(plan_adapters(model, lora)) if lora else ())

    def largest_in_a_layer(self, rank: RankShape) -> int:
        return max(size // _ranks(rank)[split] for split, size in self._largest.items())

    def of_stage(self, rank: RankShape, layers: Sequence[Layer], first: bool, last: bool) -> StageParameters:
        ranks = _ranks(rank)
        held: Counter[Split] = Counter()
        for layer, sizes in self._sizes.items():
            count = layers.count(layer)
            for split, size in sizes.items():
                held[split] += count * size // ranks[split]
        for entry, size in self._added_to_stage(rank, first, last):
            held[entry.split] += size
        vocabularies = (first or last) if self._model.tied_embeddings else first + last
        embedding = rank.vocabulary * self._model.hidden_size if vocabularies else 0
        experts = held.pop(Split.EXPERTS, 0)
        largest = max(embedding, self.largest_in_a_layer(rank))
        return StageParameters(held.total() + vocabularies * embedding, experts, largest)

    def trained_in_stage(self, rank: RankShape, layers: range, first: bool, last: bool) -> StageParameters:
        """Those with a gradient and optimizer state. They include LoRA's adapters, which `of_stage` leaves out."""
        if self._adapter_sizes:
            sizes: Counter[Split] = Counter()
            for number in (*layers, *[None] * first):  # the tower's have no layer
                sizes.update({split: n // _ranks(rank)[split] for split, n in self._adapter_sizes[number].items()})
            experts, whole = sizes.pop(Split.EXPERTS, 0), self.trained_additions(rank, first, last)
            return StageParameters(sizes.total() + whole.dense, experts + whole.experts, 0)
        held, ranks = self.of_stage(rank, self._model.stack[layers.start : layers.stop], first, last), _ranks(rank)
        if not self._frozen:
            return held
        frozen: Counter[Split] = Counter()
        for number in layers:
            for split, size in self._frozen_sizes[number].items():
                frozen[split] += size // ranks[split]
        for entry, size in self._added_to_stage(rank, first, last):
            frozen[entry.split] += size * ((None, entry.parameter) in self._frozen)
        output = EMBEDDING_PARAMETER if self._model.tied_embeddings else OUTPUT_PARAMETER
        for parameter in {*[EMBEDDING_PARAMETER] * first, *[output] * last}:
            frozen[Split.ROWS] += ((None, parameter) in self._frozen) * rank.vocabulary * self._model.hidden_size
        experts = frozen.pop(Split.EXPERTS, 0)
        return replace(held, dense=held.dense - frozen.total(), experts=held.experts - experts)

    def trained_additions(self, rank: RankShape, first: bool, last: bool) -> StageParameters:
        sizes: Counter[Split] = Counter()
        for entry, size in self._added_to_stage(rank, first, last):
            sizes[entry.split] += size * ((None, entry.parameter) not in self._frozen)
        experts = sizes.pop(Split.EXPERTS, 0)
        return StageParameters(sizes.total(), experts, 0)

    @property
    def trains_embedding(self) -> bool:
        return (None, EMBEDDING_PARAMETER) not in self._frozen

    def _added_to_stage(self, rank: RankShape, first: bool, last: bool) -> list[tuple[Entry, int]]:
        """The entries of the parts beside the text model, each with its size on one rank."""
        entries = (entry for entry in self._added if (first if entry.part.precedes_layers else last))
        return [(entry, math.prod(entry.local_shape(_ranks(rank)[entry.split]))) for entry in entries]


def _ranks(rank: RankShape) -> dict[Split, int]:
    return {Split.NONE: 1, Split.ROWS: rank.tp, Split.COLUMNS: rank.tp, Split.EXPERTS: rank.ep}
