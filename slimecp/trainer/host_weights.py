"""Weights that wait in host memory: the reference model's, and the actor's while engines use the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn


def host_copies(model: nn.Module) -> dict[Tensor, Tensor]:
    return {parameter: parameter.detach().to("cpu", copy=True) for parameter in model.parameters()}


class ReferenceWeights:
    """The reference model is the actor's modules with other values swapped in, so it takes no device memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._waiting = host_copies(model)

    def update(self) -> None:
        for parameter, waiting in self._waiting.items():
            waiting.copy_(parameter.detach())

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def values(self) -> dict[Tensor, Tensor]:
        return self._waiting

    def _swap(self) -> None:
        for parameter, waiting in self._waiting.items():
            leaving = parameter.detach().clone()
            parameter.data.copy_(waiting)
            waiting.copy_(leaving)


class ParkedModel:
    """Frees the memory behind the weight and gradient buffers. Every view of them is valid again after `restore`."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.weights = host_copies(model)
        buffers = (*model.buffers, *model.expert_parallel_buffers)
        storages = [data.untyped_storage() for buffer in buffers for data in (buffer.param_data, buffer.grad_data)]
        self._sizes = [(storage, storage.size()) for storage in storages]
        for storage in storages:
            storage.resize_(0)

    @torch.no_grad()
    def restore(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        for parameter, value in self.weights.items():
            parameter.data.copy_(value)
