"""Evaluations that run beside training. Each one's weights stay on disk until its score is logged.

So neither an engine's death, nor the trainer's, nor the end of the job loses a score.
"""

import logging
import re
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slimecp.cluster import Job
from slimecp.errors import Cancelled, JobError
from slimecp.generation.metrics import Metrics
from slimecp.generation.rollouts import Rollouts
from slimecp.recovery.saves import Saves
from slimecp.recovery.signals import StopAtOnce
from slimecp.system import event_loop
from slimecp.system.threads import in_background
from slimecp.tracking.progress import Progress
from slimecp.weights.start import StartPoint

logger = logging.getLogger(__name__)

FOLDER = "eval_weights"  # in --save
_NAME = re.compile(r"after_(\d+)_version_(\d+)")
_STOP_ATTEMPTS = 50  # of a tenth of a second. A function that never awaits cannot be cancelled, and is left behind


@dataclass(frozen=True, order=True)
class _Weights:
    rollouts_trained: int
    version: int
    folder: Path

    @property
    def rollout_id(self) -> int:
        return max(self.rollouts_trained - 1, 0)


class Evaluations:
    """They run one after another. Call it from the main thread."""

    def __init__(self, job: Job, rollouts: Rollouts, progress: Progress, saves: Saves) -> None:
        self._job, self._rollouts, self._progress, self._saves = job, rollouts, progress, saves
        self._folder = Path(str(job.config.checkpoint.save), FOLDER)
        self._exported: list[_Weights] = []
        self._started: deque[tuple[_Weights, Future[Metrics]]] = deque()
        self._failure: JobError | None = None
        self._turn = threading.Lock()  # one that was left behind may still be loading its weights
        self._stopped = threading.Event()
        self._is_launch = True

    @contextmanager
    def running(self, start: StartPoint) -> Iterator[None]:
        """For one trainer's life. What is unfinished after it is cancelled, and taken up by the next."""
        self._take_up(start)
        try:
            yield
        except StopAtOnce:
            self._stopped.set()
            raise
        except BaseException as error:
            # An engine that is given up cancels everything on the event loop.
            if (cause := self._stop()) and isinstance(error, Cancelled):
                raise cause from None
            raise
        self._stop()

    def make_room(self) -> None:
        """Before the training of a rollout that is to be evaluated."""
        if len(self._started) >= (most := self._job.config.fleets.eval_max_in_flight):
            if not self._started[0][1].done():
                logger.warning(
                    "Training waits, because --eval-max-in-flight %d evaluations are unfinished. "
                    "Raise --eval-num-gpus or --eval-interval",
                    most,
                )
            self._collect(leaving=most - 1)

    def export(self, rollouts_trained: int) -> None:
        """In the trainer's turn, and before the sync that gives these weights their version."""
        assert self._job.trainer and self._job.engines
        if any(each.rollouts_trained == rollouts_trained for each in self._exported):
            return
        version = self._job.engines.weight_version + 1
        folder, unfinished = self._folder / f"after_{rollouts_trained:07d}_version_{version}", self._folder / "partial"
        try:
            self._job.trainer.save_hf(str(unfinished), exact=True)
            unfinished.rename(folder)
        except (JobError, OSError) as error:  # raised here, it would keep the rollout from being saved
            shutil.rmtree(unfinished, ignore_errors=True)
            self._failure = JobError(f"--eval-num-gpus: {error}")
        else:
            self._exported.append(_Weights(rollouts_trained, version, folder))

    def advance(self) -> None:
        """Starts what was exported, and takes note of what has ended."""
        if self._failure:
            raise self._failure
        while self._exported:
            weights, earlier = self._exported.pop(0), self._started[-1][1] if self._started else None
            if weights.rollouts_trained:
                self._saves.awaiting_score(weights.rollout_id)
            self._started.append((weights, in_background(partial(self._evaluate, weights, earlier, self._stopped))))
        with suppress(Cancelled):  # the rollout that was cancelled with it has the cause
            self._collect(leaving=len(self._started))

    def finish(self) -> None:
        """After the job's last rollout."""
        if unfinished := sum(not outcome.done() for _, outcome in self._started):
            logger.info("Waiting for %d evaluation(s)", unfinished)
        self._collect(leaving=0)

    def _take_up(self, start: StartPoint) -> None:
        self._exported, self._failure, self._stopped = [], None, threading.Event()
        goes_on, self._is_launch = bool(start.continues) or not self._is_launch, False
        for folder in sorted(self._folder.glob("*")):
            if (name := _NAME.fullmatch(folder.name)) and goes_on and int(name[1]) <= start.first_rollout_id:
                self._exported.append(_Weights(int(name[1]), int(name[2]), folder))
            elif name or folder.name == "partial":  # that training was undone
                shutil.rmtree(folder, ignore_errors=True)

    def _evaluate(self, weights: _Weights, earlier: Future[Metrics] | None, stopped: threading.Event) -> Metrics:
        assert self._job.evaluators
        if earlier:
            earlier.result()
        with self._turn:
            if not stopped.is_set():
                self._job.evaluators.load(weights.folder, weights.version)
            if stopped.is_set():
                raise Cancelled("the evaluation was cancelled")
            metrics = dict(self._rollouts.evaluate_separately(weights.rollouts_trained, stopped.is_set))
        metrics |= {"eval/weight_version": weights.version, "eval/rollouts_trained": weights.rollouts_trained}
        self._progress.evaluated(weights.rollout_id, metrics)
        return metrics

    def _collect(self, leaving: int) -> None:
        """Those that have ended, and as many more as leave that many."""
        while self._started and (len(self._started) > leaving or self._started[0][1].done()):
            weights, outcome = self._started[0]
            metrics = outcome.result()
            if weights.rollouts_trained:
                self._saves.evaluated(weights.rollout_id, metrics)
            self._started.popleft()
            shutil.rmtree(weights.folder, ignore_errors=True)

    def _stop(self) -> BaseException | None:
        """Returns the error of an evaluation that failed by itself."""
        self._stopped.set()
        for _attempt in range(_STOP_ATTEMPTS):
            if not wait([outcome for _, outcome in self._started], timeout=0.1).not_done:
                break
            event_loop.cancel_all()
        errors = [outcome.exception() for _, outcome in self._started if outcome.done()]
        with suppress(Exception):  # another error, or a request to stop, is on its way
            self._collect(leaving=len(self._started))
        if left := len(self._started) + len(self._exported):
            logger.info("The weights of %d unfinished evaluation(s) stay in %s, for a resume", left, self._folder)
        self._started.clear()
        return next((error for error in errors if error and not isinstance(error, Cancelled)), None)
