"""Counts, by formula, the FLOPs that a rank executes in training and its share of those that the model needs."""

from collections.abc import Sequence

from slimecp.blocks.recomputation import Run, StageShare
from slimecp.config import Config
from slimecp.planner.flops import training_flops
from slimecp.planner.mtp import mtp_flops
from slimecp.planner.workload import Workload
from slimecp.trainer.ranks import from_all_ranks


class FlopCount:
    def __init__(self, config: Config, is_last_stage: bool) -> None:
        self._is_last_stage = is_last_stage
        self._config, self._frozen = config, bool(config.lora.lora_rank)
        self._executed = self._needed = 0.0

    def add(self, stage: StageShare, runs: Sequence[Run], work: Workload) -> None:
        """One micro-batch in this rank's layers. Padding is executed, and not needed."""
        share, per_token = stage.share, sum(layer.token_flops for layer in stage.layers)
        attention = share.flops(0, sum(layer.pair_flops for layer in stage.layers))
        self._needed += training_flops(
            per_token * work.micro_batch_tokens / share.cp / share.tp, attention, self._frozen
        )
        self._executed += training_flops(share.flops(per_token), attention, self._frozen) + stage.repeated_flops(runs)
        self._executed += attention * share.drops_cores
        self._executed += 3 * sum(mtp_flops(self._config, share)) * self._is_last_stage

    def take_metrics(self, scored_tokens: int) -> dict[str, float]:
        """Collective. The head scored that many of this replica's tokens, and made their logits twice."""
        model = self._config.architecture
        logits = 2 * scored_tokens * model.hidden_size * model.vocab_size / self._config.model_parallel_size
        head = training_flops(logits, 0, self._frozen)
        logits *= 1 + 3 * self._config.mtp.enable_mtp_training  # that head makes them twice, and their input's gradient
        executed, needed = zip(*from_all_ranks((self._executed + head + logits, self._needed + head)), strict=True)
        self._executed = self._needed = 0.0
        return {"perf/executed_over_model_flops": sum(executed) / sum(needed)} if sum(needed) else {}
