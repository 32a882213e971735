"""An adapter's two factors as tensors: their starting values, their product, and the base that they belong to."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from slimecp.blocks import Architecture
from slimecp.blocks.lora import A_SUFFIX, Adapter
from slimecp.blocks.model_table import policy_table
from slimecp.blocks.table import Entry, HfTensor, Part, Split, matrix_shape
from slimecp.weights.load import load_weights
from slimecp.weights.shards import Shard
from slimecp.weights.start import WeightSource


def starting_value(tensor: HfTensor, seed: int) -> Tensor:
    """Xavier for A and zero for B. It depends on the tensor's name and the seed alone, so on no layout."""
    if not tensor.name.endswith(A_SUFFIX):
        return torch.zeros((), device="cpu").expand(tensor.shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {tensor.name}".encode()))
    return torch.randn(tensor.shape, generator=generator, device="cpu") * (2 / sum(tensor.shape[-2:])) ** 0.5


def fill(shard: Shard, tensors: Mapping[str, Tensor]) -> None:
    for block in shard.blocks():
        whole = tensors[block.tensor.name].reshape(matrix_shape(block.tensor.shape))
        shard.matrix[block.in_parameter] = whole[block.in_tensor]


def factor_shape(entry: Entry, ranks: int) -> tuple[int, ...]:
    """On one rank. Experts' factors have a leading axis of experts."""
    if entry.split is Split.EXPERTS:
        experts, *rest = entry.tensors[0].shape
        return experts // ranks, *rest
    return entry.local_shape(1 if entry.split is Split.NONE else ranks)


def spread(adapter: Adapter, b: Tensor, ranks: int) -> Tensor:
    """B with a row for each of the parameter's and a column for each of A's rows, so that the update is `B @ A`."""
    if adapter.base.split is not Split.ROWS or len(adapter.base.parts) == 1:
        return b
    runs, rank = list(adapter.row_runs(ranks)), b.shape[1]
    whole = b.new_zeros(adapter.base.local_shape(ranks)[0], len(adapter.a.parts) * rank)
    for (start, height, factor), rows in zip(runs, b.split([height for _, height, _ in runs]), strict=True):
        whole[start : start + height, factor * rank : (factor + 1) * rank] = rows
    return whole


@torch.no_grad()
def merged(adapter: Adapter, weight: Tensor, a: Tensor, b: Tensor, scale: float, ranks: int) -> Tensor:
    """A rank's cut of the adapted weight. It is summed in float32, and rounded to the weight's dtype once."""
    b = spread(adapter, b, ranks)
    result = torch.empty_like(weight, device=a.device)
    matrices = (each.view(-1, *each.shape[-2:]) for each in (result, weight.view(*b.shape[:-1], -1), a, b))
    for out, base, one_a, one_b in zip(*matrices, strict=True):  # expert by expert, to bound the float32 copy
        out.copy_(base.to(a.device, torch.float32, copy=True).addmm_(one_b, one_a, alpha=scale))
    return result


def base_fingerprint(source: WeightSource, shape: Architecture) -> str:
    """Of some rows of the first and the last layer, in bf16. A copy in another format or a wider dtype has the same."""
    table = [entry for entry in policy_table(shape) if entry.part is not Part.TOWER]
    samples = [
        Shard(Entry("", Split.NONE, ((tensor.rows(0, 1),),)), 0, 1, torch.empty(1, tensor.shape[1], device="cpu"))
        for entry in table
        if entry.layer in (0, shape.layers - 1)
        for tensor in entry.tensors[:4]
        if len(tensor.shape) == 2
    ]
    load_weights(source, shape, table, samples)
    values = torch.cat([each.parameter for each in samples], dim=1).bfloat16()
    return f"{zlib.crc32(values.view(torch.uint8).numpy().tobytes()):08x}"


def with_updates(
    base: Iterable[tuple[str, Tensor]], adapters: Sequence[Adapter], factors: Mapping[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, the adapted ones in float32: most of an update is smaller than a step of bf16."""
    updates = dict(_updates(adapters, factors))
    for name, tensor in base:
        if name in updates:
            matrix = tensor.to("cpu", torch.float32, copy=True).view(matrix_shape(tuple(tensor.shape)))
            tensor = matrix.addmm_(*updates[name], alpha=scale)
        yield name, tensor


def _updates(adapters: Sequence[Adapter], factors: Mapping[str, Tensor]) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Each adapted tensor's name, with its B and its A."""
    for adapter in adapters:
        a_tensors, b_tensors = adapter.a.tensors, adapter.b.tensors
        if adapter.base.split is Split.EXPERTS:
            a, b = factors[a_tensors[0].name].view(a_tensors[0].shape), factors[b_tensors[0].name].flatten(0, -2)
            for block in adapter.base.blocks(0, 1):
                yield block.tensor.name, (b[block.in_parameter], a[block.local_row // b_tensors[0].shape[1]])
        else:
            for module, a_tensor, b_tensor in adapter.pairs:
                yield f"{module}.weight", (factors[b_tensor.name], factors[a_tensor.name])
