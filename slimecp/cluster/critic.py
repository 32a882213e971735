"""The critic, as the loop calls it. It lives in the actor's ranks, so saves and restarts of those cover it."""

from dataclasses import dataclass

from slimecp.batch import Shares, TrainReport
from slimecp.cluster.trainer_group import TrainerGroup


@dataclass(frozen=True)
class Critic:
    ranks: TrainerGroup

    def add_values(self, shares: Shares) -> Shares:
        return self.ranks.annotated(shares, lambda actor, steps: actor.annotate_values(steps))

    def train(self, rollout_id: int, shares: Shares) -> TrainReport:
        return self.ranks.on_shares(shares, lambda actor, steps: actor.train_critic(rollout_id, steps))[0]
