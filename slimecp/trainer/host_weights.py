"""Weights that wait in host memory: a frozen model's, and a trained one's while something else uses the GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from slimecp.lora.adapters import Adapters
from slimecp.trainer.pinned import copies_on_host, copy_all, wait_for_copies


def host_copies(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    parameters = list(parameters)
    return dict(zip(parameters, copies_on_host([each.data for each in parameters]), strict=True))


class ReferenceWeights:
    """A reference or a teacher is the actor's modules with other values swapped in, so it takes no device memory."""

    def __init__(self, parameters: Iterable[Tensor], is_saved: bool = False) -> None:
        """`is_saved` says that checkpoints must hold it, as it cannot be read from its source again."""
        self._waiting, self.is_saved = host_copies(parameters), is_saved

    def update(self) -> None:
        copy_all(list(self._waiting.values()), [parameter.data for parameter in self._waiting])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:  # a job that fails here may still save the actor
            self._swap()

    def values(self) -> dict[Tensor, Tensor]:
        return self._waiting

    def _swap(self) -> None:
        for parameter, waiting in self._waiting.items():
            leaving = parameter.detach().clone()
            # One stream runs both, so `waiting` has been read before it is overwritten.
            parameter.data.copy_(waiting, non_blocking=True)
            waiting.copy_(leaving, non_blocking=True)
        wait_for_copies(list(self._waiting))


class ParkedModel:
    """Frees the memory behind the weights and their gradients. Every view of them is valid again after `restore`."""

    def __init__(self, *models: DistributedDataParallel) -> None:
        self.weights = host_copies(parameter for model in models for parameter in model.parameters())
        buffers = [buffer for model in models for buffer in (*model.buffers, *model.expert_parallel_buffers)]
        storages = [data.untyped_storage() for buffer in buffers for data in (buffer.param_data, buffer.grad_data)]
        storages += [frozen.untyped_storage() for frozen in self.weights if not frozen.requires_grad]
        self._sizes = [(storage, storage.size()) for storage in storages]
        self._free()

    def park_again(self) -> None:
        """After `restore`. It reuses the host memory, since pinning takes longer than copying."""
        copy_all(list(self.weights.values()), [parameter.data for parameter in self.weights])
        self._free()

    def restore(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        copy_all([parameter.data for parameter in self.weights], list(self.weights.values()))

    def _free(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)


class WithoutAdapters(ReferenceWeights):
    """The base model, which needs no copy and no swap; or with `other`, those weights in its place."""

    def __init__(self, adapters: Adapters, other: ReferenceWeights | None = None) -> None:
        self._adapters, self._waiting, self.is_saved = adapters, other.values() if other else {}, False

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        with self._adapters.off(), super().swapped_in():
            yield
