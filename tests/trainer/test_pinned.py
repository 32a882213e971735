"""Pinned memory, with CUDA's two calls recorded instead of made."""

from types import SimpleNamespace

import pytest
import torch

from slimecp.errors import JobError
from slimecp.trainer.host_weights import ReferenceWeights
from slimecp.trainer.pinned import pinned_zeros


@pytest.fixture
def registered(monkeypatch):
    ranges = {}

    def register(address, size, flags):
        ranges[address] = size
        return 0 if size < 1 << 24 else 2

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=ranges.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    return ranges


def test_memory_is_pinned_at_its_own_size_until_the_last_tensor_goes(registered):
    kinds = [((1025, 257), torch.float32), ((3,), torch.bfloat16), ((0, 4), torch.float32), ((), torch.int64)]
    tensors = pinned_zeros(kinds)
    ((address, size),) = registered.items()
    assert 0 <= size - sum(each.nbytes for each in tensors) < 256 * len(kinds)
    assert [(tuple(each.shape), each.dtype) for each in tensors] == kinds
    for number, each in enumerate(tensors):
        assert not each.any() and each.untyped_storage().nbytes() == each.nbytes
        assert not each.numel() or address <= each.data_ptr() <= address + size - each.nbytes
        each.fill_(number + 1)
    assert all((each == number + 1).all() for number, each in enumerate(tensors))
    view = tensors[1][1:]
    del tensors, each
    assert registered and view.tolist() == [2, 2]
    del view
    assert not registered


def test_memory_that_cannot_be_pinned_is_an_error(registered):
    with pytest.raises(JobError, match=r"cannot pin 1\.0 GiB"):
        pinned_zeros([((1 << 30,), torch.uint8)])


def test_a_failed_pass_leaves_the_actors_weights_in_place():
    model = torch.nn.Linear(2, 2, bias=False)
    reference = ReferenceWeights(model.parameters())
    model.weight.data.fill_(7)
    with pytest.raises(JobError), reference.swapped_in():
        assert (model.weight != 7).all()
        raise JobError("out of memory")
    assert (model.weight == 7).all()
