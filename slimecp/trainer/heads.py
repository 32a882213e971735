"""What sits on the last stage's hidden states: its weights, and the per-token numbers that it makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.blocks.model_table import policy_table, weight_table
from slimecp.blocks.table import Entry
from slimecp.config import Config
from slimecp.losses.head import Head
from slimecp.losses.responses import Response
from slimecp.planner.pieces import head_tile
from slimecp.trainer.inputs import LocalInputs
from slimecp.weights.start import WeightSource


class ModelHead[Out](Protocol):
    table: Sequence[Entry]  # the whole model's weights, with this head's

    def attach(self, model: nn.Module) -> None:
        """Called on the freshly built model, before its weights are loaded."""

    def stored_table(self, source: WeightSource) -> Sequence[Entry]:
        """What `source` must hold. Weights outside it keep the values that `attach` gave them."""

    def output(self, model: nn.Module, responses: Sequence[Response], hidden: Tensor, inputs: LocalInputs) -> Out:
        """`hidden` is [T, 1, H], or this TP rank's slice of T under sequence parallelism."""


def whole_responses(
    local: Tensor, responses: Sequence[Response], inputs: LocalInputs, cp_group: torch.distributed.ProcessGroup
) -> Tensor:
    """From one value for each of `inputs.rows` to the whole responses, end to end. Unscored tokens get 0."""
    count = sum(len(response.mask) for response in responses)
    placed = local.new_zeros(count).index_copy(0, inputs.slots, local if inputs.picks is None else local[inputs.picks])
    # Every CP rank goes on to compute the same loss, so in backward each keeps only its own tokens' gradient.
    return tensor_parallel.reduce_from_tensor_model_parallel_region(placed, group=cp_group)


@dataclass(frozen=True)
class Output:
    """The last stage's hidden states for one micro-batch, and the ways to turn them into scores."""

    responses: Sequence[Response]
    hidden: Tensor  # [T, H]; its gradient is summed over the TP ranks
    inputs: LocalInputs
    head: Head
    cp_group: torch.distributed.ProcessGroup

    def scores(self) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies of the whole responses, end to end, on every CP rank. Unscored tokens get 0."""
        local = self.head.score(self.hidden[self.inputs.rows], self.inputs.targets)
        log_probs, entropy = (whole_responses(values, self.responses, self.inputs, self.cp_group) for values in local)
        return log_probs, entropy

    def logits(self) -> Tensor:
        """[1, T, padded vocabulary / TP], without CP and with every sample whole, for a user's own loss."""
        hidden, layout = self.hidden, self.inputs.layout
        if layout.shares_prefixes:
            hidden = hidden[torch.from_numpy(layout.local_rows(np.arange(sum(layout.seq_lens))))]
        return (hidden @ self.head.weight.T).float()[None]


class LanguageHead:
    """The output matrix that the model comes with."""

    def __init__(self, config: Config, groups: ProcessGroupCollection) -> None:
        self._config, self._groups = config, groups
        self.table: Sequence[Entry] = weight_table(config.architecture, groups.tp.size())

    def attach(self, model: nn.Module) -> None:
        pass

    def stored_table(self, source: WeightSource) -> Sequence[Entry]:
        return policy_table(self._config.architecture, self._groups.tp.size())

    def output(self, model: Any, responses: Sequence[Response], hidden: Tensor, inputs: LocalInputs) -> Output:
        config, tp = self._config, self._groups.tp
        if config.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=tp)
        weight = (
            model.shared_embedding_or_output_weight()
            if config.architecture.tied_embeddings
            else model.output_layer.weight
        )
        vocabulary, temperature = config.architecture.vocab_size, config.rollout.rollout_temperature
        head = Head(weight, vocabulary, temperature, head_tile(config), tp, config.model.gdn_backend)
        return Output(responses, hidden.squeeze(1), inputs, head, self._groups.cp)
