"""Keeps the checkpoints that evaluated best. A file in each spares it when newer ones are saved."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slimecp.config import Config
from slimecp.system.durable import write_durably
from slimecp.weights.checkpoint_folder import BEST_FILE, iteration_folder, remove_superseded, saved_ids

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
LINK = "best"


class BestCheckpoints:
    """Call it while no checkpoint is being written."""

    def __init__(self, config: Config, root: Path) -> None:
        self._options, self._root = config.checkpoint, root
        self._metric = str(self._options.best_checkpoint_metric)
        self._sign = 1 if self._options.lower_is_better else -1
        self._roots = [root, *[Path(str(config.critic.critic_save))] * config.algorithm.use_critic]
        self._awaited: set[int] = set()

    def hold(self, rollout_id: int) -> None:
        """Until its score comes."""
        self._awaited.add(rollout_id)
        self._mark(rollout_id, None)

    def scored(self, rollout_id: int, metrics: Mapping[str, Any]) -> None:
        self._awaited.discard(rollout_id)
        if math.isfinite(score := float(metrics.get(self._metric, math.nan))):
            self._mark(rollout_id, score)
        else:
            logger.warning("--best-checkpoint-metric: this evaluation has no finite %s", self._metric)
        marks = {i: json.loads(path.read_bytes()) for i in saved_ids(self._root) if (path := self._file(i)).exists()}
        # Those of another metric cannot be compared, and stay.
        scores = {i: mark["score"] for i, mark in marks.items() if mark["metric"] == self._metric}
        ranked = sorted((i for i in scores if scores[i] is not None), key=lambda i: self._sign * scores[i])
        for root in self._roots:
            for other in scores.keys() - set(ranked[: self._options.keep_best_checkpoints]) - self._awaited:
                self._file(other, root).unlink(missing_ok=True)
            remove_superseded(root, self._options.keep_last_checkpoints)
        if ranked:
            self._link(ranked[0])
            logger.info("The best %s is %.4g, in %s", self._metric, scores[ranked[0]], self._file(ranked[0]).parent)

    def _mark(self, rollout_id: int, score: float | None) -> None:
        content = json.dumps({"format_version": FORMAT_VERSION, "metric": self._metric, "score": score}).encode()
        for root in self._roots:
            if (path := self._file(rollout_id, root)).parent.exists():
                write_durably(path, content)

    def _file(self, rollout_id: int, root: Path | None = None) -> Path:
        return iteration_folder(root or self._root, rollout_id) / BEST_FILE

    def _link(self, rollout_id: int) -> None:
        try:
            (self._root / LINK).unlink(missing_ok=True)
            (self._root / LINK).symlink_to(iteration_folder(self._root, rollout_id).name)
        except OSError as error:  # some shared file systems have no links
            logger.warning("Cannot make the link %s: %s", self._root / LINK, error)
