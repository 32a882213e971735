"""The critic's role: a value head in place of the output matrix, trained towards each token's return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.batch import VALUES
from slimecp.blocks.table import Entry
from slimecp.config import Config
from slimecp.losses.advantages import assign_advantages
from slimecp.losses.hooks import LossHooks, Metrics
from slimecp.losses.responses import Response, ResponseBatch
from slimecp.losses.value import value_loss
from slimecp.trainer.heads import whole_responses
from slimecp.trainer.inputs import LocalInputs
from slimecp.trainer.meter import Meter
from slimecp.trainer.objective import MicroBatches, carries_column
from slimecp.trainer.passes import Passes
from slimecp.trainer.roles import Role
from slimecp.weights.critic import critic_table, stored_table
from slimecp.weights.start import WeightSource


@dataclass(frozen=True)
class Values:
    responses: Sequence[Response]
    values: Tensor  # float32, of the whole responses end to end; each is read where its token's log-prob would be


class ValueHead:
    """Every TP rank holds all of it, in float32."""

    def __init__(self, config: Config, groups: ProcessGroupCollection) -> None:
        self._config, self._groups = config, groups
        self.table: Sequence[Entry] = critic_table(config.architecture, groups.tp.size())

    def attach(self, model: Any) -> None:
        model.share_embeddings_and_output_weights = False
        if not model.post_process:
            return
        config, device = self._config, next(model.decoder.parameters()).device
        # Drawn on the host from the seed alone, so that it is the same at every layout.
        generator = torch.Generator().manual_seed(config.rollout.seed)
        weight = torch.randn(1, config.architecture.hidden_size, generator=generator) * config.critic.init_method_std
        model.output_layer = nn.Identity()
        layer = model.value_head = nn.Module()
        layer.weight, layer.bias = nn.Parameter(weight.to(device)), nn.Parameter(torch.zeros(1, device=device))
        for parameter in layer.parameters():  # tells Megatron to sum its gradient over the TP ranks' slices
            parameter.sequence_parallel = config.parallel.sequence_parallel  # type: ignore[attr-defined]

    def stored_table(self, source: WeightSource) -> Sequence[Entry]:
        return stored_table(source, self._config.architecture, self._groups.tp.size())

    def output(self, model: Any, responses: Sequence[Response], hidden: Tensor, inputs: LocalInputs) -> Values:
        values = nn.functional.linear(hidden.squeeze(1).float(), model.value_head.weight, model.value_head.bias)
        if self._config.parallel.sequence_parallel:  # one number a token travels, not the hidden states
            values = tensor_parallel.gather_from_sequence_parallel_region(values, False, group=self._groups.tp)
        return Values(responses, whole_responses(values[inputs.rows, 0], responses, inputs, self._groups.cp))


class ValueObjective:
    def __init__(
        self,
        config: Config,
        hooks: LossHooks,
        passes: Passes[Values],
        reference: None,
        groups: ProcessGroupCollection,
        meter: Meter,
        device: torch.device,
        teacher: None,
    ) -> None:
        self._algorithm, self._passes, self._meter, self._device = config.algorithm, passes, meter, device
        self._postprocess = hooks.postprocess
        self._is_last_stage = groups.pp.rank() == groups.pp.size() - 1

    def annotate(self, micro_batches: MicroBatches) -> Sequence[str]:
        def store(output: Values) -> None:
            parts = output.values.cpu().split([len(response.mask) for response in output.responses])
            for response, values in zip(output.responses, parts, strict=True):
                response.values = values

        with self._meter.phase("values"):
            self._passes.forward(micro_batches, store, before_step=True)
        return [VALUES]

    def prepare(self, rollout_id: int, micro_batches: MicroBatches, steps: int) -> dict[str, float]:
        responses = [response for micro_batch in micro_batches for response in micro_batch]
        if not carries_column(responses, VALUES):
            self.annotate(micro_batches)
        if not self._is_last_stage:
            return {}
        assign_advantages(responses, self._algorithm)
        if self._postprocess:
            self._postprocess(rollout_id, responses)
        return {VALUES: sum(each.masked_mean(each.values) for each in responses if each.values is not None)}

    def loss(self, output: Values) -> tuple[Tensor, Metrics]:
        batch = ResponseBatch(output.responses, self._algorithm.calculate_per_token_loss, self._device)
        return value_loss(batch, output.values, self._algorithm.value_clip)


# A value costs next to nothing, and hooks get one for every token.
CRITIC: Role[Any] = Role("critic", ValueHead, ValueObjective, scores_masked=True)
