"""A job's rollouts and evaluations: one at a time, with the engines watched, and a position that can be saved."""

import logging
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.config.engine_groups import evaluation_group
from slimecp.data.checkpoints import DataCheckpoints
from slimecp.data.launch_prompts import LaunchPrompts
from slimecp.data.mixture import MixedStream
from slimecp.data.prompts import Prompt
from slimecp.data.settings import args_by_set, load_training_prompts
from slimecp.data.source import RolloutDataSource
from slimecp.data.state import read_untrained, write_untrained
from slimecp.engine import plugin_attributes
from slimecp.engine.options import uses_stock_router
from slimecp.errors import JobError, UsageError
from slimecp.generation import conversion, dumps, http, preflight, reports, sft
from slimecp.generation.evaluation import EvalSet
from slimecp.generation.groups.stream import GroupStream
from slimecp.generation.metrics import Metrics
from slimecp.generation.rollout_function import RolloutFnEvalOutput
from slimecp.generation.separate_evaluation import SeparateEvaluation
from slimecp.generation.sources import RolloutResult, evaluation_source, training_source
from slimecp.generation.state import GenerateState
from slimecp.generation.teacher_checks import check_teachers
from slimecp.generation.watchdog import Engines, Watchdog
from slimecp.generation.window import Window
from slimecp.graders.math import checker as math_checker
from slimecp.hooks.args import flat_args
from slimecp.hooks.loading import check_hooks, load_hook
from slimecp.hooks.stacks import describe_exception
from slimecp.images.format import Marks
from slimecp.routed_experts import RoutingShape
from slimecp.sample import Sample
from slimecp.system import event_loop
from slimecp.tracking.samples_file import append_samples

logger = logging.getLogger(__name__)


class Rollouts:
    """Construction loads hooks, data and tokenizer, cheapest first, and raises UsageError for any mistake in them.

    One instance may be open in a process at a time, since plugins reach it through `GenerateState`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config  # for the packages below; generation reads `args`
        self._args = args = flat_args(config)
        GenerateState.clear_instance()
        self._state = GenerateState(args)
        self._turn = threading.Lock()  # an abort at the end of a rollout would hit a concurrent evaluation
        self._watchdog: Watchdog | None = None
        self._separate: SeparateEvaluation | None = None
        self._closed = self._stopping = False
        self._last_batch_at = 0.0

        check_hooks(args)
        self._training, self._evaluation = training_source(args), evaluation_source(args)
        if self._evaluation is None and evaluation_group(config):
            raise UsageError("--eval-num-gpus needs an --eval-function-path that generates")
        self._training.check_flags()
        self._launch_prompts = LaunchPrompts(args.prompt_data if args.rollout_global_dataset else None)
        self._source = self._open_data_source()
        self._validation = self._load_validation()
        for own, prompts in self._known_prompts:
            self._training.check(own, prompts)
        for eval_set in self._known_eval_sets:
            preflight.check_eval_set(args, eval_set)
        check_teachers(config, args)
        self._adopt_run_length()
        if not args.debug_train_only:  # last, because SGLang's parser takes seconds to import
            vars(args).update(
                {key: value for key, value in plugin_attributes(config).items() if key not in config.custom}
            )
        self._attach_source()

    @property
    def dataset_size(self) -> int:
        """Prompts per epoch, without the held-out ones; 0 if the data source does not say."""
        return len(self._source) if hasattr(self._source, "__len__") else 0

    @property
    def stream(self) -> GroupStream | None:
        """The one that the rollout function takes from, once it has."""
        stream = self._state.stream
        return stream if stream and stream.has_started else None

    def connect(
        self,
        engines: Engines | None,
        evaluators: Engines | None = None,
        routers: Mapping[str, tuple[str, int]] | None = None,
    ) -> None:
        """`routers` are those of the models in --sglang-config."""
        args, url, window = self._args, None, None
        args.sglang_model_routers = {**(args.sglang_model_routers or {}), **(routers or {})}
        if engines:
            self._state.connect(engines)
            self._watchdog = Watchdog(engines)
            url, tokens = http.router_url(engines.router_ip, engines.router_port), engines.window
            window = Window(tokens, lambda: self._state.tokenizer) if tokens else None
        separate = self._separate = SeparateEvaluation(self._state, evaluators) if evaluators else None
        watchdogs = [each for each in (self._watchdog, separate and separate.watchdog) if each]
        fleets = [each for each in (engines, evaluators) if each]
        http.policy = http.RequestPolicy(
            deadline_seconds=args.sglang_router_request_timeout_secs,
            generate_url=url,
            window=window,
            through_stock_router=uses_stock_router(self.config),
            routing=RoutingShape.of(self.config.architecture) if args.use_rollout_routing_replay else None,
            engines_recovering=lambda: any(each.is_recovering() for each in watchdogs),
            key_for=lambda url: next(filter(None, (each.key_for(url) for each in fleets)), None),
            evaluation=separate,
            note_reply=self._state.activity.note_reply,
            image_marks=Marks.of(self.config.model_dir) if self.config.architecture.vision else None,
        )
        if window:
            for own, prompts in self._known_prompts:
                self._training.check_window(own, prompts, window)
        if eval_window := separate.window if separate else window:
            for eval_set in self._known_eval_sets:
                preflight.check_eval_window(args, eval_set, eval_window)

    def generate(self, rollout_id: int) -> RolloutResult:
        """Blocks. It may run on a worker thread while the main thread trains or saves."""
        with self._watched_turn(rollout_id), self._followed("Generating", self._args.rollout_max_response_len):
            checkpoints = self._checkpoints  # a call that cannot be cancelled may outlive a rewind
            # A stream has been working on this batch since it gave the last.
            started = self._last_batch_at if self.stream else time.perf_counter()
            if not self.stream:
                checkpoints.before_rollout(rollout_id)
            rollout = self._training.next(rollout_id, self._source)
            if not self.stream:
                checkpoints.after_rollout(rollout_id)
            self._last_batch_at = time.perf_counter()
        self._dump(rollout_id, rollout.samples, evaluation=False)
        seconds = self._last_batch_at - started
        extra = self._state.solved.take_metrics() if self._state.solved else {}
        extra |= self._state.activity.take_metrics()
        metrics = reports.rollout_metrics(self._args, rollout_id, rollout.samples, rollout.metrics | extra, seconds)
        dropped, self._state.dropped = self._state.dropped, []
        return RolloutResult(rollout.samples, metrics, dropped)

    def evaluate(self, rollout_id: int) -> Metrics:
        """Waits for a running rollout first. Empty when there are no engines to evaluate with."""
        if self._evaluation is None:
            return {}
        with self._watched_turn(rollout_id), self._holding_stream(), self._followed("Evaluating"):
            output = self._evaluation.evaluate(rollout_id, self._source)
            metrics = reports.eval_metrics(self._args, rollout_id, output)
        self._keep_evaluated(rollout_id, output)
        return metrics

    def evaluate_separately(self, rollouts_trained: int, is_stopping: Callable[[], bool]) -> Metrics:
        """On the engines of --eval-num-gpus, with the weights that they have. Rollouts go on meanwhile."""
        assert self._separate
        rollout_id = max(rollouts_trained - 1, 0)
        output = self._separate.run(rollout_id, self._source, is_stopping)
        metrics = reports.eval_metrics(self._separate.args, rollout_id, output)
        self._keep_evaluated(rollout_id, output, rollouts_trained)
        return metrics

    def _keep_evaluated(
        self, rollout_id: int, output: RolloutFnEvalOutput, rollouts_trained: int | None = None
    ) -> None:
        samples = {str(name): result.get("samples") or () for name, result in output.data.items()}
        for name, of_set in samples.items():
            append_samples(self.config, rollout_id, of_set, eval_set=name, rollouts_trained=rollouts_trained)
        self._dump(rollout_id, [each for of_set in samples.values() for each in of_set], evaluation=True)

    def to_sequences(self, samples: list[Sample]) -> list[TrainSequence]:
        return conversion.to_sequences(samples, self._args, self.config)

    def validation_sequences(self) -> list[TrainSequence]:
        return self._validation

    def expect_save(self, rollout_id: int) -> None:
        self._checkpoints.expect_save(rollout_id)

    def save(self, rollout_id: int) -> None:
        """Stores the data position and the buffer as they were right after that rollout was generated.

        A stream is always further on. Its position is stored as it is now, with the prompts that are not used up.
        """
        with self._holding_stream():
            stream = self.stream
            write_untrained(self._args.save, rollout_id, stream.untrained(rollout_id) if stream else [])
            if stream:
                self._checkpoints.after_rollout(rollout_id)
            self._checkpoints.save(rollout_id)

    def load(self, rollout_id: int) -> None:
        """Goes on from after that rollout; -1 on a fresh run."""
        self._checkpoints.load(rollout_id)
        if rollout_id >= 0 and self._args.load and (groups := read_untrained(self._args.load, rollout_id)):
            logger.info("%d prompts that were started and not trained on come first", len(groups))
            self._training.take_back(groups, self._source)

    def rewind(self, rollout_id: int, folder: str | Path | None) -> None:
        """Puts the data back to that checkpoint, or with -1 to the start. The producer must have ended."""
        if stream := self._state.stream:
            stream.stop()
        self._state.stream = None
        self._args.load = None if folder is None else str(folder)
        self._source = self._open_data_source()  # the only way to reset a user's own
        if self._args.val_size and not self._args.val_data:
            self._source.hold_out(self.config.eval.held_out_rows(self.dataset_size))
        self._attach_source()
        self.load(rollout_id)

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Ends the stream. A rollout that is cancelled within the block leaves the engines alone: they may be dead."""
        self._stopping = True
        self._stop_stream()
        try:
            yield
        finally:
            self._stopping = False

    def close(self) -> None:
        """Cancels a running rollout or evaluation, whose caller gets a JobError."""
        self._closed = True
        self._stop_stream()
        event_loop.shut_down()
        math_checker.stop_workers()
        GenerateState.clear_instance()
        http.policy = http.WITHOUT_ENGINES

    @contextmanager
    def _watched_turn(self, rollout_id: int) -> Iterator[None]:
        with self._turn:
            if self._closed:
                raise JobError("the rollout was cancelled")
            self._state.rollout_id, self._state.aborted = rollout_id, False
            if self._watchdog is None:
                yield
                return
            with self._watchdog.watching(lambda: self._closed or self._stopping, goes_on=self._is_streaming):
                yield

    def _followed(self, verb: str, length_limit: int | None = None) -> AbstractContextManager[None]:
        if self._watchdog is None:
            return nullcontext()
        return self._state.activity.watching(verb, length_limit, goes_on=self._is_streaming)

    def _is_streaming(self) -> bool:
        return self.stream is not None and self.stream.is_running

    def _holding_stream(self) -> AbstractContextManager[None]:
        return self.stream.holding() if self.stream else nullcontext()

    def _stop_stream(self) -> None:
        if stream := self.stream:
            stream.stop()
        self._state.activity.stop()
        if self._watchdog:
            self._watchdog.stop()

    def _dump(self, rollout_id: int, samples: list[Sample], evaluation: bool) -> None:
        if template := self._args.save_debug_rollout_data:
            dumps.save_samples(dumps.dump_path(template, rollout_id, evaluation), rollout_id, samples)

    @property
    def _known_prompts(self) -> list[tuple[Namespace, Sequence[Prompt]]]:
        """A subclass of the data source may rewrite its prompts as it serves them."""
        if type(self._source).__module__ != RolloutDataSource.__module__:
            return [(self._args, [])]
        stream = self._source.stream
        streams = stream.streams.values() if isinstance(stream, MixedStream) else [stream]
        return [(own, each.prompts) for own, each in zip(args_by_set(self._args), streams, strict=False)]

    @property
    def _known_eval_sets(self) -> list[EvalSet]:
        return self._evaluation.eval_sets if self._evaluation else []

    def _open_data_source(self) -> Any:
        hook = load_hook("data_source_path", self._args.data_source_path)
        try:
            with self._launch_prompts.opening():
                source = hook.function(self._args)
        except (UsageError, JobError):
            raise
        except Exception as error:
            raise UsageError(f"{hook.name} failed: {describe_exception(error)}") from None
        needed = ["get_samples", "save", "load", *["add_samples"] * self._args.partial_rollout]
        if missing := [method for method in needed if not hasattr(source, method)]:
            raise UsageError(f"{hook.name} lacks the methods {', '.join(missing)}")
        if self._args.partial_rollout and type(source).add_samples is RolloutDataSource.add_samples:
            raise UsageError(f"--partial-rollout needs a data source with a buffer, which {hook.name} is not")
        return source

    def _attach_source(self) -> None:
        if self._args.skip_solved_after:
            if not isinstance(self._source, RolloutDataSource):
                raise UsageError("--skip-solved-after needs the built-in data source, or a subclass of it")
            self._state.solved = self._source.stream.solved
        self._checkpoints = DataCheckpoints(self._source, self._args, self._args.num_rollout_per_epoch)
        if self._args.fully_async:
            self._state.open_stream(self._args, self._source)

    def _load_validation(self) -> list[TrainSequence]:
        args = self._args
        if args.val_data:
            source, prompts = f"--val-data {args.val_data}", load_training_prompts(args, "--val-data", args.val_data)
        elif args.val_size:
            if not isinstance(self._source, RolloutDataSource):
                raise UsageError("--val-size cannot take rows from a custom data source; give --val-data")
            source = f"--prompt-data {args.prompt_data}"
            prompts = self._source.hold_out(self.config.eval.held_out_rows(self.dataset_size))
        else:
            return []
        sft.check_conversations(args, prompts, source)
        return conversion.validation_sequences(sft.tokenise_conversations(args, prompts, source), self.config)

    def _adopt_run_length(self) -> None:
        self.config = self.config.with_dataset_size(self.dataset_size)
        self._args.num_rollout = self.config.rollout.num_rollout
        self._args.num_rollout_per_epoch = self.config.rollout.num_rollout_per_epoch
