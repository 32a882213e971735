"""Runs the vision tower once for each distinct image of a pass, over all the ranks of the first stage.

Before the pass, the ranks share out the images, and send each feature to the ranks that hold its tokens. The features
wait on the host, and their gradients are summed there over all micro-batches. After the pass these go back the same
way, and each image is run again, for its only backward. So the GPU's memory does not grow with the number of images.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from slimecp.config import Config
from slimecp.image_spans import Image
from slimecp.losses.responses import Response
from slimecp.models.tower import Tower
from slimecp.ops import SequenceLayout
from slimecp.ops.local_blocks import upload
from slimecp.planner.estimate import Estimator
from slimecp.planner.tower import PHASE, recomputed_blocks
from slimecp.planner.workload import Workload, implied_context
from slimecp.trainer.image_routes import Demand, Routes, Rows
from slimecp.trainer.image_rows import has_images, image_stretches


@dataclass(frozen=True)
class _Held:
    """A row on the host for each image token that this rank needs."""

    routes: Routes
    rows: Tensor


class ImageFeatures:
    def __init__(
        self,
        config: Config,
        tower: Tower,
        groups: ProcessGroupCollection,
        layout: Callable[[Sequence[Response]], SequenceLayout],
        capacity: int,
    ) -> None:
        self._config, self._tower, self._groups, self._layout = config, tower, groups, layout
        weight = tower.pos_embed["weight"]
        self._device, self._dtype, self._size = weight.device, weight.dtype, tower.spec.output_size
        self._learns = any(parameter.requires_grad for parameter in tower.parameters())
        # Without sequence parallelism all TP ranks have the same rows, and the same gradients for them.
        self._cuts = groups.tp.size() if config.parallel.sequence_parallel else 1
        self._copies = groups.tp.size() // self._cuts
        work = Workload.of(config, implied_context(config).length)
        self._room = Estimator(config, capacity).stages(config, work)[0].phases[PHASE].working
        self._kept: _Held | None = None  # made with the trained weights as they are now
        self._features: _Held | None = None  # these three last for one pass
        self._gradients: _Held | None = None
        self._arriving: tuple[Tensor, list[slice], Any] | None = None
        self._forwards = self._backwards = 0.0

    @contextmanager
    def provided(self, micro_batches: Sequence[Sequence[Response]], trains: bool, own_weights: bool) -> Iterator[None]:
        """Collective, around a pass. With `own_weights`, not a reference's or a teacher's, features are kept."""
        routes, images = self._plan(micro_batches)
        if not (own_weights and self._kept and self._kept.routes.covers(routes)):
            self._kept = None
        try:
            self._features = self._kept or self._encode(routes, images)
            learns = trains and self._learns
            self._kept = self._features if own_weights and not learns else None
            self._gradients = _Held(routes, torch.zeros(routes.held_rows, self._size)) if learns else None
            yield
            self._features = None
            if self._gradients:
                self._take_arrived()
                self._backward(self._gradients, images)
        finally:
            self._features = self._gradients = self._arriving = None

    def forget(self) -> None:
        self._kept = None

    def take_counts(self) -> tuple[float, float]:
        """The images that this rank has run forward and backward. A block that ran again counts for its share."""
        counts, self._forwards, self._backwards = (self._forwards, self._backwards), 0, 0
        return counts

    def place(self, responses: Sequence[Response], layout: SequenceLayout, embeddings: Tensor) -> Tensor:
        """This rank's embeddings, [T, 1, H], with the images' features in their rows."""
        assert self._features is not None
        holder = self._groups.tp_dp_cp.rank() % self._replica_size // self._copies
        own = [each for each in image_stretches(responses, layout, self._cuts) if each.holder == holder]
        # A rank without images still joins the graph: frozen layers run backward on all ranks or on none.
        if not (own or self._gradients):
            return embeddings

        def places(held: _Held) -> list[slice]:
            return [held.routes.place(each.span.image.digest, each.first, each.count) for each in own]

        rows = np.concatenate([np.empty(0, np.int64), *(np.arange(each.row, each.row + each.count) for each in own)])
        staged = torch.empty(len(rows), self._size, dtype=self._dtype, pin_memory=embeddings.is_cuda)
        torch.cat([self._features.rows[:0], *map(self._features.rows.__getitem__, places(self._features))], out=staged)
        collect = partial(self._collect, places(self._gradients)) if self._gradients else None
        anchor = embeddings.new_empty(0, requires_grad=collect is not None)
        features = staged.to(self._device, non_blocking=True)
        return _Placed.apply(embeddings, anchor, upload(rows, self._device), features, collect)

    @property
    def _replica_size(self) -> int:
        return self._groups.tp.size() * self._groups.cp.size()

    def _plan(self, micro_batches: Sequence[Sequence[Response]]) -> tuple[Routes, dict[bytes, Image]]:
        groups, copies = self._groups, self._copies
        first_rank = groups.dp.rank() * self._replica_size
        images: dict[bytes, Image] = {}
        demands: dict[bytes, Demand] = {}
        for responses in filter(has_images, micro_batches):
            for stretch in image_stretches(responses, self._layout(responses), self._cuts):
                image = images.setdefault(stretch.span.image.digest, stretch.span.image)
                demand = demands.setdefault(image.digest, Demand(stretch.span.tokens))
                for copy in range(copies):
                    demand.add(
                        first_rank + stretch.holder * copies + copy, stretch.first, stretch.first + stretch.count
                    )
        replicas = [demands] * groups.dp.size()
        if len(replicas) > 1:
            dist.all_gather_object(replicas, demands, group=groups.dp)
        return Routes(replicas, self._replica_size, groups.tp_dp_cp.rank(), self._tower.spec.flops), images

    @torch.no_grad()
    def _encode(self, routes: Routes, images: dict[bytes, Image]) -> _Held:
        held = torch.empty(routes.held_rows, self._size, dtype=self._dtype)
        for round_ in routes.rounds():
            features = self._run([images[digest] for digest in round_.chunk])
            for exchange in round_.exchanges:
                leaving = features[upload(np.concatenate(exchange.encoded), self._device)]
                arrived = self._all_to_all(leaving, exchange.encoded, exchange.held)
                held[torch.from_numpy(np.concatenate(exchange.held))] = arrived.cpu()
        return _Held(routes, held)

    def _backward(self, gradients: _Held, images: dict[bytes, Image]) -> None:
        spec = self._tower.spec
        for round_ in gradients.routes.rounds():
            chunk = [images[digest] for digest in round_.chunk]
            tokens = sum(image.pixels.size for image in chunk) // (3 * spec.token_side**2)
            total = torch.zeros(tokens, self._size, device=self._device)
            for exchange in round_.exchanges:
                leaving = gradients.rows[torch.from_numpy(np.concatenate(exchange.held))].to(self._device)
                arrived = self._all_to_all(leaving, exchange.held, exchange.encoded)
                # Rank by rank no row comes twice, so the sum's order is fixed.
                for rows, part in zip(exchange.encoded, arrived.split(list(map(len, exchange.encoded))), strict=True):
                    if len(rows):
                        total.index_add_(0, upload(rows, self._device), part, alpha=1 / self._copies)
                del leaving, arrived, part
            if chunk:
                total = total.to(self._dtype)
                self._run(chunk, recomputed_blocks(self._config, tokens, self._room)).backward(total)
                self._backwards += len(chunk)

    def _run(self, chunk: Sequence[Image], recomputed: int = 0) -> Tensor:
        if not chunk:
            return torch.empty(0, self._size, dtype=self._dtype, device=self._device)
        self._forwards += len(chunk) * (1 + recomputed / self._tower.spec.depth)
        return self._tower([image.pixels for image in chunk], recomputed)

    def _all_to_all(self, rows: Tensor, leaving: Sequence[Rows], arriving: Sequence[Rows]) -> Tensor:
        if len(leaving) == 1:
            return rows
        taken, given = ([len(each) for each in side] for side in (arriving, leaving))
        arrived = rows.new_empty(sum(taken), self._size)
        dist.all_to_all_single(arrived, rows, taken, given, group=self._groups.tp_dp_cp)
        return arrived

    def _collect(self, places: list[slice], gradient: Tensor) -> None:
        """It is added a micro-batch later, so that the host does not wait for the copy."""
        self._take_arrived()
        copy = gradient.to("cpu", non_blocking=True)
        self._arriving = copy, places, torch.cuda.current_stream().record_event() if gradient.is_cuda else None

    def _take_arrived(self) -> None:
        if self._arriving is None or self._gradients is None:
            return
        (copy, places, copied), self._arriving = self._arriving, None
        if copied:
            copied.synchronize()
        for place, part in zip(places, copy.split([each.stop - each.start for each in places]), strict=True):
            self._gradients.rows[place].add_(part)


class _Placed(torch.autograd.Function):
    """`anchor` stands for the tower in the graph. The features' gradient goes to `collect`."""

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, anchor: Tensor, rows: Tensor, features: Tensor, collect: Any) -> Tensor:
        ctx.rows, ctx.collect = rows, collect
        return embeddings.index_copy(0, rows, features[:, None])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.collect and len(ctx.rows):
            ctx.collect(d_out[ctx.rows, 0])
        return d_out.index_fill(0, ctx.rows, 0) if ctx.needs_input_grad[0] else None, None, None, None, None
