"""Saves a data source as it was right after a rollout, though the next may be running already."""

import logging
import threading
from argparse import Namespace
from pathlib import Path

from slimecp.data.source import DataSource, RolloutDataSource
from slimecp.data.state import state_path, write_state
from slimecp.hooks.loading import Hook
from slimecp.weights.checkpoint_folder import run_folder

logger = logging.getLogger(__name__)


class DataCheckpoints:
    """The built-in state is copied after every rollout. A source with its own `save` cannot be copied, so when
    the next rollout is about to start ahead of a due checkpoint, that `save` is called early."""

    def __init__(self, source: DataSource, args: Namespace, rollouts_per_epoch: int | None) -> None:
        self._args = args
        if args.load:  # data sources look for their files beside the checkpoints
            args.load = str(run_folder(Path(args.load)))
        self._intervals = [interval for interval in (args.save_interval, rollouts_per_epoch) if interval]
        name = f"--data-source-path {args.data_source_path}"
        self._save, self.load = Hook(name, source.save), Hook(name, source.load)
        self._copyable: RolloutDataSource | None = None
        if isinstance(source, RolloutDataSource) and type(source).save is RolloutDataSource.save:
            self._copyable = source
        self._lock = threading.Lock()
        self._copies: dict[int, bytes] = {}
        self._started: int | None = None
        self._saved: set[int] = set()
        self._expected: int | None = None

    def expect_save(self, rollout_id: int) -> None:
        """A checkpoint will follow that rollout, though no interval says so."""
        self._expected = rollout_id

    def before_rollout(self, rollout_id: int) -> None:
        with self._lock:
            previous, self._started = self._started, rollout_id
            if self._copyable is not None or previous is None or previous in self._saved or not self._args.save:
                return
            is_due = self._args.save_interval and any((previous + 1) % interval == 0 for interval in self._intervals)
            if is_due or previous == self._expected:
                self._save(previous)
                self._saved.add(previous)

    def after_rollout(self, rollout_id: int) -> None:
        if self._copyable is not None and self._args.save:
            kept = {earlier: state for earlier, state in self._copies.items() if earlier >= rollout_id - 2}
            self._copies = kept | {rollout_id: self._copyable.encode_state()}

    def save(self, rollout_id: int) -> None:
        with self._lock:
            if state := self._copies.get(rollout_id):
                write_state(state_path(self._args.save, rollout_id), state)
            elif rollout_id not in self._saved:
                if self._started is not None and self._started > rollout_id:
                    logger.warning("%s is past rollout %d, so resuming will skip prompts", self._save.name, rollout_id)
                self._save(rollout_id)
                self._saved.add(rollout_id)
