"""Routing replay: the actor's passes over a micro-batch all use the same experts, the engine's or its first pass's.

Only the choice is replayed. The experts' weights come from the present router, which therefore still learns.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.batch import ROUTED_EXPERTS
from slimecp.blocks import Moe
from slimecp.config import Config
from slimecp.losses.responses import Response
from slimecp.models.layer import DecoderLayer
from slimecp.ops import SequenceLayout
from slimecp.routed_experts import RoutingShape, id_type, rows_that_matter
from slimecp.trainer.inputs import local_column

_PADDING, _IDLE, _COUNTED = range(3)  # an idle token comes after the last that is trained on


class Choices:
    """One pass's experts for this rank's tokens of a micro-batch. It is the `Pack`'s `choose_experts`."""

    def __init__(self, places: dict[nn.Module, int], experts: Tensor, kinds: Tensor, known: bool) -> None:
        self._places = places
        self.experts = experts  # [this stage's expert layers, T, top-k]
        self._known = [known] * len(places)
        self._is_token, self.counted = (kinds != _PADDING)[:, None], kinds == _COUNTED
        self.differs = torch.zeros(experts.shape[:2], dtype=torch.bool, device=experts.device)

    def __call__(self, block: nn.Module, own: Tensor) -> Tensor:
        """Recomputation may call it a second time."""
        place = self._places[block]
        if not self._known[place]:
            self.experts[place], self._known[place] = own, True
        chosen = torch.where(self._is_token, self.experts[place].long(), own)
        self.differs[place] = (chosen.sort().values != own.sort().values).any(1) & self.counted
        return chosen


class RoutingReplay:
    def __init__(self, config: Config, model: nn.Module, groups: ProcessGroupCollection, device: torch.device) -> None:
        moe = RoutingShape.of(config.architecture)
        self._model = model
        self._groups, self._device, self._top_k = groups, device, moe.top_k
        self._id_type = torch.from_numpy(np.empty(0, id_type(moe.experts))).dtype
        self.from_engine = config.routing.use_rollout_routing_replay
        self._is_split = config.parallel.sequence_parallel
        layers = [
            each for each in model.modules() if isinstance(each, DecoderLayer) and each.spec.find(Moe) is not None
        ]
        self._layers = [layer.layer_number - 1 for layer in layers]
        self._places: dict[nn.Module, int] = {layer.mlp: place for place, layer in enumerate(layers)}
        self._recorded: dict[Hashable, Tensor] = {}  # on the host, by what the micro-batch holds
        self._running: list[tuple[Hashable, Choices]] = []

    @contextmanager
    def replaying(self, micro_batches: Iterable[Sequence[Response]]) -> Iterator[None]:
        """For one pass over these. Outside it the model routes freely, as the reference and a teacher must."""
        upcoming, self._running = iter(micro_batches), []

        def before_micro_batch(_: nn.Module, __: object, keywords: dict[str, Any]) -> None:
            pack = keywords["packed_seq_params"]
            pack.choose_experts = self._choices(next(upcoming), pack.layout)

        with self._model.register_forward_pre_hook(before_micro_batch, with_kwargs=True):
            yield

    @contextmanager
    def old_policy_pass(self, micro_batches: Iterable[Sequence[Response]]) -> Iterator[None]:
        self._recorded = {}
        with self.replaying(micro_batches):
            yield
        running, self._running = self._running, []
        if not self.from_engine:
            self._recorded = {key: choices.experts.cpu() for key, choices in running}

    def _choices(self, responses: Sequence[Response], layout: SequenceLayout) -> Choices:
        kinds = self._own_share(layout.shard(_token_kinds(responses))).to(self._device)
        key = tuple((each.sequence.index, hash(each.sequence.tokens.tobytes())) for each in responses)
        experts = self._recorded.pop(key, None)
        if self.from_engine and (column := local_column(responses, ROUTED_EXPERTS, layout)) is not None:
            experts = self._own_share(column)[:, self._layers].transpose(0, 1)
        known = experts is not None
        if experts is None:
            experts = torch.empty(len(self._layers), len(kinds), self._top_k, dtype=self._id_type)
        choices = Choices(self._places, experts.to(self._device), kinds, known)
        self._running.append((key, choices))
        return choices

    def finish_step(self) -> dict[str, float]:
        """Collective. How often the router would have chosen another set of experts."""
        running, self._running = [choices for _, choices in self._running], []
        differs, counted = (
            torch.cat([each.differs for each in running], 1),
            torch.cat([each.counted for each in running]),
        )
        anywhere = differs.any(0).to(torch.uint8)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, self._groups.pp)
        sums = torch.stack([anywhere.sum(), counted.sum(), differs.sum(), counted.sum() * len(differs)])
        dist.all_reduce(sums)
        changed_tokens, tokens, changed_choices, choices = sums.tolist()
        return {
            "routing_mismatch": changed_tokens / max(tokens, 1),
            "routing_mismatch_per_layer": changed_choices / max(choices, 1),
        }

    def _own_share(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self._groups.tp.size())[self._groups.tp.rank()] if self._is_split else rows


def _token_kinds(responses: Sequence[Response]) -> Tensor:
    kinds = [np.empty(0, np.uint8)]
    for sequence in (response.sequence for response in responses):
        kinds.append(np.full(len(sequence.tokens), _IDLE, np.uint8))
        kinds[-1][: rows_that_matter(len(sequence.tokens), sequence.response_length, sequence.loss_mask)] = _COUNTED
    return torch.from_numpy(np.concatenate(kinds))
