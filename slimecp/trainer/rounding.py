"""--quantization-aware: passes multiply by the engines' rounded weights, and their gradients update the exact ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from slimecp.blocks.fp8 import is_cut_in_whole_blocks
from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.ops.fp8 import Scales, dequantise
from slimecp.trainer.pinned import copy_all, host_zeros_like
from slimecp.weights.fp8 import Fp8Format, engine_format, stored_format
from slimecp.weights.shards import Shard
from slimecp.weights.transforms import runs_with_rows


def rounding_format(config: Config) -> Fp8Format | None:
    """A job without engines rounds as `slimecp export --fp8` will."""
    if not config.model.quantization_aware:
        return None
    backend = config.model.gdn_backend
    return engine_format(config) or stored_format(config.model_dir, backend) or Fp8Format(backend=backend)


def scale_kinds(config: Config) -> set[Scales]:
    """Each is a binary of the quantiser that the job will run."""
    fp8 = rounding_format(config) or engine_format(config)
    return {fp8.scales, fp8.scales_of("")} if fp8 else set()


class Rounding:
    """The parameters are rounded in place, once for all micro-batches, while their exact values wait on the host."""

    def __init__(self, fp8: Fp8Format | None, shards: Sequence[Shard]) -> None:
        """Without a format it does nothing."""
        self._fp8, self._exact = fp8, list[Tensor]()
        self._runs: list[tuple[str, Shard, slice]] = []
        for shard in shards:
            for run, quantised, rows in runs_with_rows(shard.entry, shard.ranks, fp8) if fp8 else ():
                if quantised:
                    self._runs.append((name := run.parts[0][0].tensor.name, shard, rows))
                    if not is_cut_in_whole_blocks(run, shard.ranks):
                        raise UsageError(f"--quantization-aware needs whole blocks of {name} on each rank")

    def apply_for_good(self) -> None:
        for name, shard, rows in self._runs:
            assert self._fp8 is not None
            dequantise(*self._fp8.quantised(name, shard.matrix[rows]), out=shard.matrix[rows])

    @contextmanager
    def applied(self) -> Iterator[None]:
        if not self._runs:
            yield
            return
        matrices = [shard.matrix[rows] for _, shard, rows in self._runs]
        self._exact = self._exact or host_zeros_like(matrices)
        copy_all(self._exact, matrices)
        try:
            self.apply_for_good()
            yield
        finally:  # a job that fails here may still save
            copy_all(matrices, self._exact)
