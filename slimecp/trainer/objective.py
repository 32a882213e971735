"""What a rollout is trained towards: the log-prob passes, the advantages, and each micro-batch's loss."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain, product

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from slimecp.batch import ROLLOUT_LOG_PROBS, TEACHER_LOG_PROBS, VALUES
from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.losses.advantages import (
    assign_advantages,
    reward_side_kl,
    subtract_teacher_kl,
    teacher_kl,
    whiten_advantages,
)
from slimecp.losses.hooks import LossHooks, Metrics
from slimecp.losses.policy import policy_loss, sft_loss
from slimecp.losses.responses import Response, ResponseBatch
from slimecp.trainer.heads import Output
from slimecp.trainer.host_weights import ReferenceWeights
from slimecp.trainer.meter import Meter
from slimecp.trainer.passes import Passes
from slimecp.trainer.ranks import from_all_ranks
from slimecp.trainer.routing import RoutingReplay

MicroBatches = Sequence[Sequence[Response]]

_PREFIXES = {"ref_log_probs": "ref_", TEACHER_LOG_PROBS: "teacher_"}  # by which slime tells a hook whose pass it is


def carries_column(responses: Sequence[Response], name: str) -> bool:
    """Collective, so that all ranks skip a pass or none does."""
    return any(from_all_ranks(any(response.sequence.column(name) is not None for response in responses)))


class Objective:
    def __init__(
        self,
        config: Config,
        hooks: LossHooks,
        passes: Passes[Output],
        reference: ReferenceWeights | None,
        groups: ProcessGroupCollection,
        meter: Meter,
        device: torch.device,
        teacher: ReferenceWeights | None = None,
        routing: RoutingReplay | None = None,
    ) -> None:
        self._routing = routing
        self._distillation, self._teacher = config.distillation, teacher
        self._has_critic = config.algorithm.use_critic
        self._config, self._algorithm, self._hooks = config, config.algorithm, hooks
        self._passes, self._reference, self._groups, self._meter, self._device = (
            passes,
            reference,
            groups,
            meter,
            device,
        )

    def annotate(self, micro_batches: MicroBatches) -> Sequence[str]:
        """The two sides of the KL in the reward, which a critic's returns include."""
        self._require_columns(list(chain.from_iterable(micro_batches)), only_for_kl=True)
        self._score_reference(micro_batches)
        self._score_old_policy(micro_batches, steps=1)
        return ["old_log_probs", "ref_log_probs"]

    def prepare(self, rollout_id: int, micro_batches: MicroBatches, steps: int) -> dict[str, float]:
        """Gives the responses on the last stage their advantages. Returns per-sample means, summed over them."""
        responses = [response for micro_batch in micro_batches for response in micro_batch]
        entropies: list[float] = []
        if self._algorithm.compute_advantages_and_returns:
            self._require_columns(responses)
            if self._teacher:
                with self._meter.phase("teacher_log_probs"), self._teacher.swapped_in():
                    self._score(micro_batches, TEACHER_LOG_PROBS)
            annotated = self._has_critic and carries_column(responses, "ref_log_probs")
            if not annotated:
                self._score_reference(micro_batches)
            if not annotated or self._algorithm.use_rollout_logprobs or self._config.tracking.use_rollout_entropy:
                entropies = self._score_old_policy(micro_batches, steps)
        if self._groups.pp.rank() < self._groups.pp.size() - 1:
            return {}
        if self._algorithm.compute_advantages_and_returns:
            self._assign_advantages(responses)
        if self._hooks.postprocess:
            self._hooks.postprocess(rollout_id, responses)
        return self._statistics(responses) | ({"entropy": sum(entropies)} if entropies else {})

    def loss(self, output: Output) -> tuple[Tensor, Metrics]:
        """Before the step's divisor."""
        batch = ResponseBatch(output.responses, self._algorithm.calculate_per_token_loss, self._device)
        if self._algorithm.loss_type == "custom_loss":
            assert self._hooks.loss is not None
            return self._hooks.loss(batch, output)
        log_probs, entropy = output.scores()
        if self._algorithm.loss_type == "sft_loss":
            return sft_loss(batch, log_probs)
        return policy_loss(batch, log_probs, entropy, self._algorithm, self._hooks)

    def _score_reference(self, micro_batches: MicroBatches) -> None:
        if self._reference:
            with self._meter.phase("ref_log_probs"), self._reference.swapped_in():
                self._score(micro_batches, "ref_log_probs")

    def _score_old_policy(self, micro_batches: MicroBatches, steps: int) -> list[float]:
        """Returns the responses' mean entropies, if it took a pass."""
        field, needed = "old_log_probs", self._needs_old_policy_pass(steps)
        routing = self._routing
        if self._algorithm.use_rollout_logprobs:
            records_routing = routing is not None and not routing.from_engine
            field, needed = "trainer_log_probs", (self._algorithm.get_mismatch_metrics or records_routing) and steps > 1
            needed = needed or self._config.tracking.use_rollout_entropy
            for response in chain.from_iterable(micro_batches):
                response.old_log_probs = response.rollout_log_probs
        if not needed:
            return []
        with self._meter.phase("log_probs"), routing.old_policy_pass(micro_batches) if routing else nullcontext():
            return self._score(micro_batches, field)

    def _needs_old_policy_pass(self, steps: int) -> bool:
        """With one step, the training pass is the old policy, unless something needs its values beforehand."""
        hooks = self._hooks
        hooked = any((hooks.advantages, hooks.postprocess, hooks.loss, hooks.before_scoring))
        in_advantages = self._algorithm.kl_coef != 0 or self._distillation.use_opd
        return steps > 1 or in_advantages or hooked or self._config.tracking.use_rollout_entropy

    def _require_columns(self, responses: Sequence[Response], only_for_kl: bool = False) -> None:
        flags = ("use_rollout_logprobs", "use_tis", "get_mismatch_metrics")
        needs = [(f"--{name.replace('_', '-')}", ROLLOUT_LOG_PROBS) for name in flags if getattr(self._algorithm, name)]
        if self._distillation.use_opd and not self._teacher:
            needs.append(("--opd-type sglang", TEACHER_LOG_PROBS))
        if self._has_critic and not only_for_kl:
            needs.append(("--advantage-estimator ppo", VALUES))
        for (flag, column), response in product(needs, responses):
            if getattr(response, column) is None:
                if response.mask.any():
                    raise JobError(f"{flag} needs {column}, which sample {response.sequence.index} does not have")
                setattr(response, column, torch.zeros(len(response.mask)))

    def _score(self, micro_batches: MicroBatches, field: str) -> list[float]:
        """Stores each response's log-probs in `field`, and returns its mean entropy."""

        def store(output: Output) -> list[float]:
            lengths = [len(response.mask) for response in output.responses]
            log_probs, entropies = (values.cpu().split(lengths) for values in output.scores())
            for response, values in zip(output.responses, log_probs, strict=True):
                setattr(response, field, values)
            return [response.masked_mean(values) for response, values in zip(output.responses, entropies, strict=True)]

        if self._hooks.before_scoring:
            self._hooks.before_scoring(self._passes.model, _PREFIXES.get(field, ""))
        scored = self._passes.forward(micro_batches, store, before_step=field not in _PREFIXES)
        return [entropy for entropies in scored for entropy in entropies]

    def _assign_advantages(self, responses: Sequence[Response]) -> None:
        if self._hooks.advantages:
            self._hooks.advantages(responses)
        else:
            assign_advantages(responses, self._algorithm)
        if self._distillation.use_opd:
            subtract_teacher_kl(responses, self._distillation.opd_kl_coef)
        if self._algorithm.normalize_advantages:
            whiten_advantages(responses, self._groups.dp, self._device)

    def _statistics(self, responses: Sequence[Response]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for response in responses:
            kl = reward_side_kl(response, self._algorithm.kl_coef, self._algorithm.kl_loss_type)
            own = response.old_log_probs if response.trainer_log_probs is None else response.trainer_log_probs
            quantities = {
                "advantages": response.advantages,
                "returns": response.returns,
                "kl": None if response.advantages is None else kl,
                "log_probs": own,
                "ref_log_probs": response.ref_log_probs,
                "rollout_log_probs": response.rollout_log_probs,
                "teacher_log_probs": response.teacher_log_probs,
                "opd_reverse_kl": teacher_kl(response) if self._distillation.use_opd else None,
            }
            for name, values in quantities.items():
                if values is not None:
                    totals[name] = totals.get(name, 0.0) + response.masked_mean(values)
        return totals
