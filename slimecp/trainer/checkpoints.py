"""Saves and restores the trainer's state. Each rank writes the part that its optimizer owns."""

import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict

from slimecp.blocks.model_table import draft_table
from slimecp.blocks.table import Part
from slimecp.config import Config
from slimecp.config.freezing import frozen_parameters
from slimecp.config.rope_override import Override
from slimecp.errors import JobError
from slimecp.planner.pieces import OPTIMIZER_PIECE
from slimecp.trainer.host_weights import ReferenceWeights
from slimecp.trainer.optimizer import Optimizer
from slimecp.trainer.pinned import copies_on_host
from slimecp.weights import checkpoint_folder
from slimecp.weights.checkpoint_folder import OPTIMIZER, REFERENCE, WEIGHTS, Kind, Manifest
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.sharded import load_rectangles, rectangles
from slimecp.weights.shards import Shard

logger = logging.getLogger(__name__)

_WRITE_TIMEOUT = timedelta(hours=1)  # ranks wait for the slowest disk


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    words = (tensor.detach().view(-1).view(torch.int16) for tensor in tensors)
    # A sum of integers is taken over a 64-bit copy, hence the pieces.
    return int(sum(piece.sum() for each in words for piece in each.split(OPTIMIZER_PIECE // 4)))


@dataclass(frozen=True)
class Commit:
    """How a written folder becomes a checkpoint."""

    finish: Callable[[Path, Manifest, int | None], None] = checkpoint_folder.commit  # runs on the first rank
    pair_id: str | None = None
    after: Future[None] | None = None  # a write that must have succeeded first


class Checkpoints:
    def __init__(
        self,
        config: Config,
        shards: Sequence[Shard],
        optimizer: Optimizer,
        reference: ReferenceWeights | None,
        adapters: dict[str, Any] | None = None,
        draft_optimizer: Optimizer | None = None,
    ) -> None:
        """With `adapters`, their record, the frozen base is left out."""
        self._adapters, self._draft = adapters, draft_optimizer
        self._config, self._optimizer = config, optimizer
        self._shards = {shard.parameter: shard for shard in shards}
        self._reference = reference if reference and reference.is_saved else None
        # Its own group, so that a write in the background cannot interleave with the collectives of training.
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_WRITE_TIMEOUT))
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self.bytes = sum(item.data.nbytes for item in self._owned_rectangles())  # this rank's, of one checkpoint

    def save(
        self, rollout_id: int, weight_version: int | None = None, kind: Kind = "regular", how: Commit | None = None
    ) -> Future[None] | None:
        """Returns the write, if it goes on in the background."""
        how = how or Commit()
        self.wait()
        options = self._config.checkpoint
        manifest = Manifest(
            rollout_id,
            self._optimizer.schedule_steps,
            None if options.no_save_optim else self._optimizer.adam_steps,
            has_reference=self._reference is not None,
            hf_checkpoint=str(self._config.model_dir),
            weight_version=weight_version,
            pair_id=how.pair_id,
            adapters=self._adapters,
            kind=kind,
            rope=Override.among(self._config.engine.server_args).rope,
            flags=self._config.stored(),
            learning_rate=max(self._optimizer.learning_rates, default=None),
            earlier_rollouts=options.earlier_rollouts,
            draft_adam_steps=self._draft.adam_steps if self._draft else 0,
        )
        items = list(self._owned_rectangles())
        if options.async_save:
            copies = copies_on_host([item.data for item in items])
            items = [replace(item, data=copy) for item, copy in zip(items, copies, strict=True)]
            self._pending = self._writer.submit(self._write, items, manifest, how)
        else:
            self._write(items, manifest, how)
        return self._pending

    def wait(self) -> None:
        """Until the last checkpoint is committed; raises what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def restore(self, folder: Path, manifest: Manifest) -> None:
        """Everything but the actor's weights, which are loaded like any others."""
        wanted: list[ShardedTensor] = []
        if self._reference and manifest.has_reference:
            for parameter, values in self._reference.values().items():
                wanted += rectangles(REFERENCE, self._shards[parameter], values)
        options = self._config.checkpoint
        if manifest.adam_steps is None and options.after_restart:
            self._optimizer.resume_at(manifest.schedule_steps, 0)
        elif manifest.adam_steps is not None and (options.after_restart or not options.no_load_optim):
            wanted += self._state_of(self._optimizer)
            if self._draft and self._has_draft_state(folder):
                wanted += self._state_of(self._draft)
                self._draft.resume_at(manifest.schedule_steps, manifest.draft_adam_steps)
            self._optimizer.resume_at(manifest.schedule_steps, manifest.adam_steps)
            self._report_learning_rate(manifest)
        load_rectangles(folder, wanted)

    def _state_of(self, optimizer: Optimizer) -> Iterator[ShardedTensor]:
        for owned in optimizer.owned_ranges():
            for name, values in owned.state.items():
                yield from rectangles(f"{OPTIMIZER}{name}/", self._shards[owned.parameter], values, owned.start)

    def _has_draft_state(self, folder: Path) -> bool:
        """If the checkpoint's job trained no draft, or less of it than this one, its optimizer starts afresh."""
        stored, frozen = read_metadata(folder), frozen_parameters(self._config)
        trained = (entry for entry in draft_table(self._config.architecture) if (None, entry.parameter) not in frozen)
        return all(f"{OPTIMIZER}exp_avg/{entry.tensors[0].name}" in stored for entry in trained)

    def _report_learning_rate(self, manifest: Manifest) -> None:
        if dist.get_rank() or not self._optimizer.learning_rates:
            return
        before, now = manifest.learning_rate, max(self._optimizer.learning_rates)
        whose = "The critic's" if self._config.critic.actor else "The"
        length, length_before = self._config.optimizer.lr_decay_iters, manifest.flags.get("lr_decay_iters")
        place = f"step {manifest.schedule_steps} of a schedule of {length}"
        if before is None or math.isclose(before, now):
            logger.info("%s learning rate goes on at %.3g, at %s", whose, now, place)
            return
        if length != length_before and "lr_decay_iters" not in self._config.given:
            place += f", whose length follows --num-rollout. --lr-decay-iters {length_before} keeps the old one"
        logger.warning("%s learning rate moves from the checkpoint's %.3g to %.3g, at %s", whose, before, now, place)

    def _owned_rectangles(self) -> Iterator[ShardedTensor]:
        frozen = () if self._adapters else self._optimizer.frozen_ranges()
        draft = (*self._draft.owned_ranges(), *self._draft.frozen_ranges()) if self._draft else ()
        for owned in (*self._optimizer.owned_ranges(), *frozen, *draft):
            shard = self._shards[owned.parameter]
            if shard.is_copy:
                continue
            values = {WEIGHTS: owned.weights}
            if not self._config.checkpoint.no_save_optim:
                values |= {f"{OPTIMIZER}{name}/": state for name, state in owned.state.items()}
            if self._reference and shard.entry.part is not Part.DRAFT:
                whole = self._reference.values()[owned.parameter].view(-1)
                values[REFERENCE] = whole[owned.start :][: len(owned.weights)]
            for prefix, tensor in values.items():
                yield from rectangles(prefix, shard, tensor, owned.start)

    def _write(self, items: Sequence[ShardedTensor], manifest: Manifest, how: Commit) -> None:
        if how.after:
            how.after.result()
        options = self._config.checkpoint
        assert options.save is not None
        root = Path(options.save)
        folder = checkpoint_folder.partial_folder(root, manifest.rollout_id)
        by_key = defaultdict(list)
        for item in items:
            by_key[item.key].append(item)

        def prepare() -> None:
            checkpoint_folder.remove_partial_folders(root)
            folder.mkdir(parents=True)

        def commit() -> None:
            save_config(CheckpointingConfig("torch_dist", 1), str(folder))
            how.finish(root, manifest, options.keep_last_checkpoints)

        try:
            self._on_first_rank(prepare)
            # Megatron's own entry point is bound to the default process group; this is what it runs.
            dcp.save(
                mcore_to_pyt_state_dict(by_key),
                # Copying ahead would open a CUDA context on the first GPU from the background thread.
                storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
                planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
                process_group=self._group,
            )
            self._on_first_rank(commit)
        except (OSError, dcp.CheckpointException) as error:
            cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
            # torch reports a full disk as an unexpected position in a file.
            free = shutil.disk_usage(next(path for path in folder.parents if path.exists())).free
            # Both kinds of error reach all ranks through a collective, so by now none is writing.
            self._on_first_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
            raise JobError(
                f"cannot write the checkpoint {folder}, where {free / 2**30:.1f} GiB are free: {cause}. "
                "Earlier checkpoints are intact"
            ) from None

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        """All ranks wait for it, and fail with it."""
        outcome: list[OSError | None] = [None]
        if dist.get_rank() == 0:
            try:
                action()
            except OSError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[0]:
            raise outcome[0]
