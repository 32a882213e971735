"""Two trainers on one rank. They share its process groups, take turns on its device, and save as one."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from slimecp.batch import Column, TrainReport, TrainStep
from slimecp.config import Config
from slimecp.config.critic import critic_config
from slimecp.losses.hooks import LossHooks
from slimecp.losses.responses import Response
from slimecp.trainer.checkpoints import Commit
from slimecp.trainer.critic import CRITIC
from slimecp.trainer.trainer import Prepared, Trainer
from slimecp.weights import checkpoint_folder
from slimecp.weights.checkpoint_folder import Kind, Manifest
from slimecp.weights.critic import find_critic_start
from slimecp.weights.start import find_start


class ActorWithCritic(Trainer):
    """The actor. Whatever concerns a rank's state as a whole covers its critic too."""

    def __init__(self, config: Config, hooks: LossHooks) -> None:
        self._take_turns, self._critic_config = config.roles_take_turns, critic_config(config)
        start = find_critic_start(config, find_start(config))
        self._prepared: Prepared | None = None
        critic_hooks = LossHooks(postprocess=self._follow_hooks if hooks.edit_responses else None)
        self.critic = Trainer(self._critic_config, critic_hooks, CRITIC, start)
        if start.resumed and config.checkpoint_folder:
            self._finish_interrupted_commit(start.actor.folder, start.resumed)
        if self._take_turns:
            self.critic.offload()
        super().__init__(config, hooks)

    def annotate_values(self, steps: Sequence[TrainStep]) -> list[dict[str, Column]] | None:
        self._give_device_to_critic()
        return self.critic.annotate(steps)

    def train_critic(self, rollout_id: int, steps: Sequence[TrainStep]) -> TrainReport:
        if self._hooks.edit_responses:  # they run once, with the actor's log-probs, and both roles follow them
            self._give_device_to_actor()
            self._prepared = super()._prepare(rollout_id, steps)
        self._give_device_to_critic()
        report = self.critic.train(rollout_id, steps)
        return TrainReport(tuple(map(_as_critics, report.steps)), _as_critics(report.rollout))

    def annotate(self, steps: Sequence[TrainStep]) -> list[dict[str, Column]] | None:
        self._give_device_to_actor()
        return super().annotate(steps)

    def train(self, rollout_id: int, steps: Sequence[TrainStep]) -> TrainReport:
        self._give_device_to_actor()
        return super().train(rollout_id, steps)

    def save(self, rollout_id: int, weight_version: int | None = None, kind: Kind = "regular") -> None:
        """The critic's checkpoint is finished first and gets its name last; see `slimecp.weights.critic`."""
        self.wait_for_save()
        pair_id, options = uuid.uuid4().hex, self._critic_config.checkpoint

        def commit_both(root: Path, manifest: Manifest, keep_last: int | None) -> None:
            checkpoint_folder.commit(root, manifest, keep_last)
            checkpoint_folder.publish(Path(str(options.save)), rollout_id, options.keep_last_checkpoints)

        self._give_device_to_critic()
        sealing = Commit(lambda root, manifest, _: checkpoint_folder.seal(root, manifest), pair_id)
        sealed = self.critic.checkpoints.save(rollout_id, weight_version, kind, sealing)
        self._give_device_to_actor()
        self.checkpoints.save(rollout_id, weight_version, kind, Commit(commit_both, pair_id, after=sealed))

    def checkpoint_bytes(self) -> int:
        return super().checkpoint_bytes() + self.critic.checkpoint_bytes()

    def wait_for_save(self) -> None:
        self.critic.wait_for_save()
        super().wait_for_save()

    def fingerprint(self) -> tuple[int, int]:
        (steps, weights), (critic_steps, critic_weights) = super().fingerprint(), self.critic.fingerprint()
        return steps + critic_steps, weights + critic_weights

    def offload(self) -> None:
        self.critic.offload()
        super().offload()

    def onload(self) -> None:
        """Each comes back when it has work, which spares the one that has to wait a trip."""

    def _prepare(self, rollout_id: int, steps: Sequence[TrainStep]) -> Prepared:
        prepared, self._prepared = self._prepared, None
        return prepared or super()._prepare(rollout_id, steps)

    def _follow_hooks(self, rollout_id: int, responses: Sequence[Response]) -> None:
        assert self._prepared is not None
        edited = (response for step in self._prepared[0] for micro_batch in step for response in micro_batch)
        for own, actors in zip(responses, edited, strict=True):
            own.mask, own.hook_mask_total = actors.mask, actors.hook_mask_total
            if actors.has_hook_returns:
                own.returns = actors.returns

    def _give_device_to_critic(self) -> None:
        if self._take_turns:
            super().offload()
        self.critic.onload()

    def _give_device_to_actor(self) -> None:
        if self._take_turns:
            self.critic.offload()
        super().onload()

    def _finish_interrupted_commit(self, folder: Path, manifest: Manifest) -> None:
        """The next save would delete it as unfinished, while it is still the only partner of the actor's."""
        options = self._critic_config.checkpoint
        dist.barrier()  # every rank has read it
        if dist.get_rank() == 0 and options.save:
            root = Path(options.save)
            if folder == checkpoint_folder.partial_folder(root, manifest.rollout_id):
                checkpoint_folder.publish(root, manifest.rollout_id, options.keep_last_checkpoints)


def _as_critics(metrics: dict[str, float]) -> dict[str, float]:
    """train/critic-value_loss as in slime, and perf/critic_optimizer_time beside the actor's."""
    renamed = {}
    for name, value in metrics.items():
        group, _, rest = name.partition("/")
        prefix = {"train": "critic-", "rollout": ""}.get(group, "critic_")
        renamed[f"{group}/{prefix}{rest.removeprefix('critic_')}"] = value
    return renamed
