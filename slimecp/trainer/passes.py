"""Runs micro-batches through the model under Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.batch import MicroBatch
from slimecp.config import Config
from slimecp.losses.responses import Response
from slimecp.models.common import Pack
from slimecp.ops import SequenceLayout
from slimecp.planner.pieces import token_multiple
from slimecp.planner.workload import Workload
from slimecp.trainer.heads import ModelHead
from slimecp.trainer.image_features import ImageFeatures
from slimecp.trainer.image_rows import local_positions
from slimecp.trainer.inputs import local_inputs
from slimecp.trainer.ranks import from_all_ranks
from slimecp.trainer.recomputation import Recomputation
from slimecp.trainer.side_head import SideTraining

Result = TypeVar("Result")


class Passes[Out]:
    def __init__(
        self,
        config: Config,
        model: DistributedDataParallel,
        groups: ProcessGroupCollection,
        device: torch.device,
        on_micro_batch: Callable[[int], None],
        score_masked: bool,
        head: ModelHead[Out],
        side: SideTraining | None,
    ) -> None:
        """`on_micro_batch` is told the token count of each micro-batch as it starts."""
        self._config, self._model, self._groups, self._device = config, model, groups, device
        self._on_micro_batch, self._score_masked = on_micro_batch, score_masked
        self._head, self._side = head, side
        self.recomputation = Recomputation(config, groups)
        self._images: ImageFeatures | None = None
        if config.architecture.tower and groups.pp.rank() == 0:
            tower = model.module.model.visual
            self._images = ImageFeatures(config, tower, groups, self.layout, self.recomputation.capacity)

    @property
    def model(self) -> nn.Module:
        return self._model

    def forward(
        self, micro_batches: Sequence[Sequence[Response]], read: Callable[[Out], Result], before_step: bool = False
    ) -> list[Result]:
        """Returns what `read` made of each micro-batch that has samples. Only the last stage has results.

        `before_step` says that the next step starts from the present weights, and so can use the images' features.
        """
        self._model.eval()
        with torch.no_grad(), self._with_images(micro_batches, trains=False, own_weights=before_step):
            return self._run(micro_batches, lambda output: (torch.zeros((), device=self._device), read(output)), True)

    def forward_backward(
        self, micro_batches: Sequence[Sequence[Response]], loss: Callable[[Out], tuple[Tensor, Result]]
    ) -> list[Result]:
        """Adds the gradients of the losses to this rank's buffers."""
        self._model.train()
        with self._with_images(micro_batches, trains=True, own_weights=True):
            return self._run(micro_batches, loss, False)

    def forget_images(self) -> None:
        if self._images:
            self._images.forget()

    def take_image_metrics(self) -> dict[str, float]:
        """Collective. How many images went through the tower, over all ranks."""
        if not self._config.architecture.tower:
            return {}
        self.forget_images()
        forwards, backwards = zip(*from_all_ranks(self._images.take_counts() if self._images else (0, 0)), strict=True)
        return {"perf/tower_forwards": sum(forwards), "perf/tower_backwards": sum(backwards)}

    def layout(self, responses: Sequence[Response]) -> SequenceLayout:
        lengths, shared = _sizes(responses)
        multiple = token_multiple(self._config)
        return SequenceLayout(lengths, self._groups.cp, multiple=multiple, balanced=True, shared=shared)

    def _with_images(
        self, micro_batches: Sequence[Sequence[Response]], trains: bool, own_weights: bool
    ) -> AbstractContextManager[None]:
        return self._images.provided(micro_batches, trains, own_weights) if self._images else nullcontext()

    def _run(
        self,
        micro_batches: Sequence[Sequence[Response]],
        finish: Callable[[Out], tuple[Tensor, Result]],
        forward_only: bool,
    ) -> list[Result]:
        works = [Workload.of_lengths(*_sizes(batch)) for batch in micro_batches]
        side = None if forward_only else self._side
        plans = iter([()] * len(works) if forward_only else self.recomputation.plan(works))

        def forward_step(pending: Iterator[Sequence[Response]], model: nn.Module) -> tuple[Tensor, Callable]:
            responses = next(pending)
            layout = self.layout(responses)
            self._on_micro_batch(layout.stream_tokens)
            inputs = local_inputs(responses, layout, self._device, self._score_masked)
            pack = Pack(layout=layout, runs=next(plans), carries_embeddings=side is not None)
            layout.grid_positions = local_positions(responses, layout, self._device)
            tokens, embeddings = inputs.tokens[None], None  # without any, the model looks them up itself
            if self._images:
                embeddings = self._images.place(responses, layout, self._model.module.embedding(tokens, None))
            hidden = model(tokens, None, None, embeddings, packed_seq_params=pack, output_processor=_keep_hidden)

            def on_last_stage(hidden: Tensor) -> tuple[Tensor, int, Result | None]:
                if side:  # before the policy's head, so that the two never hold memory together
                    side.forward_backward(self._model.module, responses, hidden, pack)
                if not responses:  # all padding, run only to serve other ranks' tokens with this one's experts
                    return hidden[:0].sum(dtype=torch.float32), 0, None
                loss, result = finish(self._head.output(self._model.module, responses, hidden, inputs))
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


def _sizes(responses: Sequence[Response]) -> tuple[list[int], list[int]]:
    batch = MicroBatch(tuple(response.sequence for response in responses))
    return batch.lengths, batch.shared


def _keep_hidden(hidden_states: Tensor, **_: Any) -> Tensor:
    return hidden_states
