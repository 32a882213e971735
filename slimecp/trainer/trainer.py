"""A trainer rank's life: build, train on rollouts, validate, hand out weights, save."""

import gc
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from slimecp.batch import Column, TrainReport, TrainStep
from slimecp.config import Config
from slimecp.errors import JobError, NotFinite
from slimecp.losses.hooks import LossHooks
from slimecp.losses.responses import Response, ResponseBatch
from slimecp.trainer.assembly import assemble, assemble_side, check_kernels
from slimecp.trainer.cache import release_cache, release_cache_if_due
from slimecp.trainer.checkpoints import Checkpoints, checksum
from slimecp.trainer.communicators import open_communicators
from slimecp.trainer.diagnostics import dump_responses, traced, traced_rollouts
from slimecp.trainer.heads import Output
from slimecp.trainer.host_weights import ParkedModel
from slimecp.trainer.meter import Meter, reading_metrics
from slimecp.trainer.objective import MicroBatches
from slimecp.trainer.optimizer import Optimizer, with_gradient_buffers
from slimecp.trainer.passes import Passes
from slimecp.trainer.ranks import (
    from_all_ranks,
    initialize_groups,
    speaks_for_replica,
    speaks_for_stage,
    sum_over_replicas,
)
from slimecp.trainer.roles import ACTOR, Role
from slimecp.trainer.rounding import Rounding, rounding_format
from slimecp.trainer.routing import RoutingReplay
from slimecp.trainer.self_checks import check_report, make_deterministic
from slimecp.trainer.side_head import SideTraining
from slimecp.weights.checkpoint_folder import Kind
from slimecp.weights.fp8 import engine_format
from slimecp.weights.hf_export import export_hf
from slimecp.weights.shards import AS_IN_A_CHECKPOINT, Gathering, Shard, WeightGatherer
from slimecp.weights.start import StartPoint, find_start

_MOST_SKIPS_IN_A_ROW = 3
_NO_HOOKS = LossHooks()

type Prepared = tuple[list[list[list[Response]]], dict[str, float]]  # by step and micro-batch; and their statistics


class Trainer:
    """Every method is collective, and returns the same on every rank."""

    def __init__(
        self, config: Config, hooks: LossHooks = _NO_HOOKS, role: Role[Any] = ACTOR, start: StartPoint | None = None
    ) -> None:
        gc.freeze()  # later collections need not walk the objects of Megatron's and torch's imports
        self._config, self._hooks, self._role = config, hooks, role
        self._device = (
            torch.device("cuda", torch.cuda.current_device()) if config.device == "cuda" else torch.device("cpu")
        )
        self._groups = groups = initialize_groups(config)
        self._meter = Meter(config)
        start = start or find_start(config)
        if config.self_checks.deterministic_mode:
            make_deterministic()
        if hooks.at_start:
            hooks.at_start()
        check_kernels(config, self._device)

        head = role.head(config, groups)
        self._side: SideTraining | None = None
        side_shards: list[Shard] = []
        with self._meter.explaining_out_of_memory("start_up"):
            built = assemble(config, groups, head, start)
            self._model = with_gradient_buffers(built.model, groups)
            self._optimizer = Optimizer(config, self._model, self._device)
            if config.architecture.trains_draft:
                side_head = role.side_head(config, groups)
                side_model, side_shards = assemble_side(config, groups, side_head, built.model, head.table, start)
                self._side = SideTraining(config, side_head, side_model, groups, self._device)
        self._models = nn.ModuleList([self._model, *([self._side.model] if self._side else [])])
        self._optimizers = [self._optimizer, *([self._side.optimizer] if self._side else [])]
        self._learning_side = self._side if self._side and self._side.learns else None
        self._reference, self._adapters = built.reference, built.adapters
        fp8 = rounding_format(config) if role is ACTOR else None
        self._rounding = Rounding(fp8, [*built.shards, *side_shards])
        if fp8 and built.reference:  # else the KL from it would measure the rounding
            with built.reference.swapped_in():
                Rounding(fp8, built.shards).apply_for_good()
        saved, record = (built.adapters.shards, built.adapters.record) if built.adapters else (built.shards, None)
        self.checkpoints = Checkpoints(
            config,
            [*saved, *side_shards],
            self._optimizer,
            self._reference,
            record,
            self._side.optimizer if self._side else None,
        )
        if start.resumed:
            self.checkpoints.restore(start.actor.folder, start.resumed)

        cluster = config.cluster
        node_width = cluster.actor_num_gpus_per_node if config.device == "cuda" else 1
        timeout = timedelta(minutes=cluster.distributed_timeout_minutes)
        self._gatherer = WeightGatherer(head.table, [*built.shards, *side_shards], self._device, node_width, timeout)
        # Hooks may read, or unmask, tokens that the loss would skip.
        score_masked = role.scores_masked or hooks != _NO_HOOKS
        self._passes = Passes(
            config,
            self._model,
            groups,
            self._device,
            self._meter.start_micro_batch,
            score_masked,
            head,
            self._learning_side,
        )
        self._routing = None
        objective = role.objective
        if config.routing.use_routing_replay and role is ACTOR:
            self._routing = RoutingReplay(config, self._model, groups, self._device)
            objective = partial(objective, routing=self._routing)
        self._objective = objective(
            config, hooks, self._passes, self._reference, groups, self._meter, self._device, built.teacher
        )
        self._parking: ParkedModel | None = None  # kept between turns, for its host memory
        self._parked: ParkedModel | None = None
        self._steps_done = self._skips_in_a_row = 0
        self._traced_rollouts = traced_rollouts(config, start.first_rollout_id)
        release_cache()

    @property
    def data_parallel_rank(self) -> int:
        return self._groups.dp.rank()

    def capacity(self) -> int:
        """The bytes of the smallest card."""
        return self._passes.recomputation.capacity

    def annotate(self, steps: Sequence[TrainStep]) -> list[dict[str, Column]] | None:
        """For each sequence, what the other role needs of this one. Only one rank of each replica answers."""
        micro_batches = [micro_batch for step in steps for micro_batch in self._responses(step)]
        with self._rounding.applied():
            names = self._objective.annotate(micro_batches)
        if not speaks_for_replica(self._groups):
            return None
        responses = (response for micro_batch in micro_batches for response in micro_batch)
        return [{name: getattr(response, name).numpy() for name in names} for response in responses]

    def train(self, rollout_id: int, steps: Sequence[TrainStep]) -> TrainReport:
        self.checkpoints.raise_if_failed()
        debug = self._config.debug
        tracing = rollout_id in self._traced_rollouts and speaks_for_stage(self._groups)
        with traced(debug.profile_dir, rollout_id) if debug.profile_dir and tracing else nullcontext():
            batches, totals = self._prepare(rollout_id, steps)
            micro_batches = [micro_batch for batch in batches for micro_batch in batch]
            if debug.save_debug_train_data and speaks_for_replica(self._groups):
                responses = [response for micro_batch in micro_batches for response in micro_batch]
                dump_responses(debug.save_debug_train_data, rollout_id, responses, self._groups.dp)
            if self._config.optimizer.reset_optimizer_states:
                for optimizer in self._optimizers:
                    optimizer.reset_moments()
            step_metrics = []
            for number, (step, batch) in enumerate(zip(steps, batches, strict=True)):
                if self._hooks.before_step:
                    self._hooks.before_step(rollout_id, number, self._model, *self._optimizer.as_megatron_has_it)
                    self._passes.forget_images()  # it may have changed the tower
                step_metrics.append(self._step(step, batch))
        scored = sum(int(each.sequence.loss_mask.sum()) for micro_batch in micro_batches for each in micro_batch)
        flops = self._passes.recomputation.flop_count.take_metrics(scored if self._role is ACTOR else 0)
        interval = self._config.algorithm.ref_update_interval
        if self._reference and interval and (rollout_id + 1) % interval == 0:
            with self._rounding.applied():
                self._reference.update()
        samples = sum(step.global_batch_size for step in steps)
        metrics = {f"rollout/{name}": total / samples for name, total in totals.items()} | flops
        imbalance = max(self._passes.layout(micro_batch).attention_imbalance() for micro_batch in micro_batches)
        metrics |= self._passes.take_image_metrics()
        metrics["perf/micro_batches"] = len(micro_batches) / len(steps)
        metrics["perf/attention_imbalance"] = max(from_all_ranks(imbalance))
        metrics |= reading_metrics(from_all_ranks(self._meter.take_readings()))
        report = TrainReport(tuple(step_metrics), metrics)
        check_report(self._config, self._role.name, rollout_id, report)
        return report

    def validate(self, steps: Sequence[TrainStep]) -> dict[str, float]:
        """The supervised loss of held-out sequences. `steps` has every data-parallel rank's share."""
        micro_batches = self._responses(steps[self.data_parallel_rank])

        def losses(output: Output) -> Tensor:
            token_losses = -output.scores()[0]
            by_token, by_sample = (ResponseBatch(output.responses, mode, self._device) for mode in (True, False))
            return torch.stack([by_token.total(token_losses), by_sample.total(token_losses), by_token.mask.sum()])

        with self._meter.phase("validation"), self._rounding.applied():
            sums = sum((part.double().cpu() for part in self._passes.forward(micro_batches, losses)), torch.zeros(3))
        totals = sum_over_replicas(
            self._groups, dict(zip(("by_token", "by_sample", "tokens"), sums.tolist(), strict=True))
        )
        readings = reading_metrics(from_all_ranks(self._meter.take_readings()))
        return {
            "eval/val_loss": totals["by_token"] / max(totals["tokens"], 1),
            "eval/val_sample_loss": totals["by_sample"] / steps[0].global_batch_size,
        } | {name: value for name, value in readings.items() if "validation" in name}

    def named_weights(self, wanted: Gathering = AS_IN_A_CHECKPOINT) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their Hugging Face names, one at a time. Works while offloaded."""
        with self._meter.phase("gather_weights"):
            if self._adapters:
                wanted = replace(wanted, transforms=(self._adapters.merge, *wanted.transforms))
            yield from self._gatherer.named_tensors(self._parked.weights if self._parked else {}, wanted)

    def open_communicators(self) -> None:
        open_communicators(self._config, self._groups, self._models, self._gatherer, self._device)
        release_cache()

    def save_hf(self, folder: str, exact: bool = False, rollouts: int | None = None) -> None:
        """In the dtypes of --hf-checkpoint, or with `exact` as a sync would send them and with no `adapter` folder."""
        adapters, parked = None if exact else self._adapters, self._parked.weights if self._parked else {}
        factors = adapters.gathered(parked, self._gatherer) if adapters else {}
        config, wanted = self._config, Gathering(on_every_rank=False)
        tensors = self._gatherer.named_tensors(parked, wanted) if adapters else self.named_weights(wanted)
        if dist.get_rank() == 0:
            widen = bool(adapters) or (exact and config.dtype == "float32")
            whole = adapters.merged_whole(tensors, factors) if adapters else tensors
            origin, shape = config.model_dir, config.architecture
            try:
                fp8 = engine_format(config) if exact else None
                export_hf(whole, origin, Path(folder), shape, float32=widen, rollouts=rollouts, fp8=fp8)
                if adapters:
                    adapters.export(factors, Path(folder))
            except OSError as error:
                raise JobError(f"cannot export the model to {folder}: {error}") from None
            finally:
                deque(tensors, maxlen=0)  # else the other ranks would be left in the gathering, unable to save
        deque(tensors, maxlen=0)  # the other ranks only take part in the gathering

    def save(self, rollout_id: int, weight_version: int | None = None, kind: Kind = "regular") -> None:
        self.checkpoints.save(rollout_id, weight_version, kind)

    def checkpoint_bytes(self) -> int:
        """This rank's share."""
        return self.checkpoints.bytes

    def fingerprint(self) -> tuple[int, int]:
        """This rank's own. It changes with every applied step, and with anything else that touches the weights."""
        weights = self._parked.weights.values() if self._parked else self._models.parameters()
        return self._optimizer.schedule_steps, checksum(weights)

    def wait_for_save(self) -> None:
        self.checkpoints.wait()

    def offload(self) -> None:
        """Gives up the device's memory until `onload`."""
        if self._parked is None:
            with self._meter.phase("sleep"):
                for optimizer in self._optimizers:
                    optimizer.move_state(torch.device("cpu"))
                if self._parking:
                    self._parking.park_again()
                self._parked = self._parking = self._parking or ParkedModel(*self._models)
                release_cache()

    def onload(self) -> None:
        if self._parked is not None:
            with self._meter.phase("wake_up"):
                self._parked.restore()
                self._parked = None
                for optimizer in self._optimizers:
                    optimizer.move_state(self._device)

    def _prepare(self, rollout_id: int, steps: Sequence[TrainStep]) -> Prepared:
        batches = [self._responses(step) for step in steps]
        micro_batches = [micro_batch for batch in batches for micro_batch in batch]
        with self._rounding.applied():
            totals = self._objective.prepare(rollout_id, micro_batches, len(steps))
        return batches, sum_over_replicas(self._groups, totals)

    def _responses(self, step: TrainStep) -> list[list[Response]]:
        """Ranks that share experts must run equally many micro-batches, so a short share gets empty ones."""
        count = len(step.micro_batches)
        micro_batches = [micro_batch.sequences for micro_batch in step.micro_batches]
        micro_batches += [()] * (max(from_all_ranks(count)) - count)
        return [[Response.of(sequence) for sequence in sequences] for sequences in micro_batches]

    def _step(self, step: TrainStep, micro_batches: MicroBatches) -> dict[str, float]:
        divisor, side = self._divisor(step, micro_batches), self._learning_side

        def loss(output: Any) -> tuple[Tensor, dict[str, Tensor]]:
            total, metrics = self._objective.loss(output)
            return total / divisor, {name: value.detach() for name, value in metrics.items()}

        replaying = self._routing.replaying(micro_batches) if self._routing else nullcontext()
        with self._meter.phase(f"{self._role.name}_train"), replaying, self._rounding.applied():
            self._optimizer.zero_gradients()
            if side:
                side.start_step()
            totals: Counter[str] = Counter()
            for metrics in self._passes.forward_backward(micro_batches, loss):
                totals.update(dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True)))
        results = {name: total / divisor for name, total in sum_over_replicas(self._groups, totals).items()}
        results |= self._routing.finish_step() if self._routing else {}
        results |= {f"lr-pg_{index}": rate for index, rate in enumerate(self._optimizer.learning_rates)}
        with self._meter.phase("optimizer"):
            norm, schedule_steps = float(self._optimizer.reduce_gradients()), self._optimizer.schedule_steps
            applied = np.isfinite(results.get("loss", 0.0)) and self._optimizer.step(norm)
            results |= side.finish_step(schedule_steps, bool(applied)) if side else {}
        self._count_step(bool(applied), results.get("loss"), norm)
        results |= {"grad_norm": norm, "global_batch_size": step.global_batch_size, "skipped": int(not applied)}
        return {f"train/{name}": value for name, value in results.items()}

    def _divisor(self, step: TrainStep, micro_batches: MicroBatches) -> float:
        if not self._config.algorithm.calculate_per_token_loss:
            return step.global_batch_size
        if not self._hooks.edit_responses:
            return step.global_token_count
        tokens = sum(max(1, int(each.mask.sum())) for batch in micro_batches for each in batch)
        return sum_over_replicas(self._groups, {"tokens": tokens})["tokens"]  # the hook may have changed masks

    def _count_step(self, applied: bool, loss: float | None, norm: float) -> None:
        self._steps_done += 1
        release_cache_if_due(self._steps_done, self._config.cluster.empty_cache_interval)
        self._skips_in_a_row = 0 if applied else self._skips_in_a_row + 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            self.checkpoints.wait()
            raise NotFinite(
                f"{self._skips_in_a_row} steps in a row had a loss or gradient that is not finite "
                f"(loss {loss}, gradient norm {norm}). None was applied, so the weights are those from before them"
            )
