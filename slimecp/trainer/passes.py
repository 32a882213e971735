"""Runs micro-batches through the model under Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.config import Config
from slimecp.losses.head import Head
from slimecp.losses.responses import Response
from slimecp.memory.pieces import head_tile, token_multiple
from slimecp.models.common import Pack
from slimecp.models.rotary import Rotary
from slimecp.ops import SequenceLayout
from slimecp.trainer.inputs import LocalInputs, local_inputs

Result = TypeVar("Result")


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
        count = sum(len(response.mask) for response in self.responses)
        placed = (values.new_zeros(count).index_copy(0, self.inputs.slots, values) for values in local)
        # Every CP rank goes on to compute the same loss, so in backward each keeps only its own tokens' gradient.
        log_probs, entropy = (
            tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=self.cp_group) for values in placed
        )
        return log_probs, entropy

    def logits(self) -> Tensor:
        """[1, T, padded vocabulary / TP], which only a user's own loss needs."""
        return (self.hidden @ self.head.weight.T).float()[None]


class Passes:
    def __init__(
        self,
        config: Config,
        model: DistributedDataParallel,
        groups: ProcessGroupCollection,
        device: torch.device,
        on_micro_batch: Callable[[int], None],
        score_masked: bool,
    ) -> None:
        """`on_micro_batch` is told the token count of each micro-batch as it starts."""
        self._config, self._model, self._groups, self._device = config, model, groups, device
        self._on_micro_batch, self._score_masked = on_micro_batch, score_masked
        self._rotary = Rotary(config.architecture, device)

    def forward(self, micro_batches: Sequence[Sequence[Response]], read: Callable[[Output], Result]) -> list[Result]:
        """Returns what `read` made of each micro-batch that has samples. Only the last stage has results."""
        self._model.eval()
        with torch.no_grad():
            return self._run(micro_batches, lambda output: (output.hidden.new_zeros(()), read(output)), True)

    def forward_backward(
        self, micro_batches: Sequence[Sequence[Response]], loss: Callable[[Output], tuple[Tensor, Result]]
    ) -> list[Result]:
        """Adds the gradients of the losses to this rank's buffers."""
        self._model.train()
        return self._run(micro_batches, loss, False)

    def layout(self, responses: Sequence[Response]) -> SequenceLayout:
        lengths = [len(response.sequence.tokens) for response in responses]
        return SequenceLayout(lengths, self._groups.cp, multiple=token_multiple(self._config), balanced=True)

    def _run(
        self,
        micro_batches: Sequence[Sequence[Response]],
        finish: Callable[[Output], tuple[Tensor, Result]],
        forward_only: bool,
    ) -> list[Result]:
        def forward_step(pending: Iterator[Sequence[Response]], model: nn.Module) -> tuple[Tensor, Callable]:
            responses = next(pending)
            layout = self.layout(responses)
            self._on_micro_batch(sum(len(response.sequence.tokens) for response in responses))
            inputs = local_inputs(responses, layout, self._device, self._score_masked)
            pack = Pack(layout=layout, rotary=self._rotary.angles(layout.positions(self._device)))
            hidden = model(inputs.tokens[None], None, None, packed_seq_params=pack, output_processor=_keep_hidden)

            def on_last_stage(hidden: Tensor) -> tuple[Tensor, int, Result | None]:
                if not responses:  # all padding, run only to serve other ranks' tokens with this one's experts
                    return hidden[:0].sum(dtype=torch.float32), 0, None
                loss, result = finish(self._output(responses, hidden, inputs))
                return loss, 0, result  # Megatron's token count goes unused

            return hidden, on_last_stage

        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=[self._model],
            num_microbatches=len(micro_batches),
            seq_length=0,  # stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )
        self._model.module.set_input_tensor(None)  # or a stage would keep its last input, and that input's gradient
        return [result for result, responses in zip(results, micro_batches, strict=False) if responses]

    def _output(self, responses: Sequence[Response], hidden: Tensor, inputs: LocalInputs) -> Output:
        config, tp = self._config, self._groups.tp
        if config.parallel.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=tp)
        model = self._model.module
        weight = (
            model.shared_embedding_or_output_weight()
            if config.architecture.tied_embeddings
            else model.output_layer.weight
        )
        head = Head(weight, config.architecture.vocab_size, config.rollout.rollout_temperature, head_tile(config), tp)
        return Output(responses, hidden.squeeze(1), inputs, head, self._groups.cp)


def _keep_hidden(hidden_states: Tensor, **_: Any) -> Tensor:
    return hidden_states
