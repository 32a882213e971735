"""Loads the user's code and data, and hands them to the rollout driver as callables."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.data.checkpoints import DataCheckpoints
from slimecp.data.prompts import Prompt
from slimecp.data.settings import load_training_prompts
from slimecp.data.source import RolloutDataSource
from slimecp.data.state import read_untrained, write_untrained
from slimecp.engine import plugin_attributes
from slimecp.errors import JobError, UsageError
from slimecp.generation import conversion, dumps, http, preflight, reports, sft
from slimecp.generation.driver import RolloutCalls, RolloutDriver, RolloutResult
from slimecp.generation.evaluation import EvalSet
from slimecp.generation.groups.returned import without_bad_groups
from slimecp.generation.metrics import Metrics
from slimecp.generation.producer import Producer
from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput, generate_rollout
from slimecp.generation.sample_hooks import sample_rules
from slimecp.generation.samples.sampler import flatten
from slimecp.generation.state import GenerateState
from slimecp.generation.streaming import open_stream
from slimecp.generation.teacher_checks import check_teachers
from slimecp.generation.watchdog import Engines
from slimecp.graders.math import checker as math_checker
from slimecp.hooks.args import flat_args
from slimecp.hooks.loading import Hook, check_hooks, describe_exception, load_hook
from slimecp.routed_experts import RoutingShape
from slimecp.sample import Sample
from slimecp.tracking.samples_file import append_samples

logger = logging.getLogger(__name__)


class Rollouts:
    """Construction loads hooks, data and tokenizer, cheapest first, and raises UsageError for any mistake in them.

    One instance may be open in a process at a time, since plugins reach it through `GenerateState`.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._args = args = flat_args(config)
        GenerateState.clear_instance()
        self._state = GenerateState(args)
        report = partial(reports.rollout_metrics, args)
        calls = RolloutCalls(self._generate, self._evaluate, report, lambda: self._state.stream)
        self._driver = RolloutDriver(calls, config.debug)
        http.policy.deadline_seconds = config.engine.sglang_router_request_timeout_secs
        replays = config.routing.use_rollout_routing_replay
        http.policy.routing = RoutingShape.of(config.architecture) if replays else None

        check_hooks(args)
        self._rollout_function = load_hook("rollout_function_path", args.rollout_function_path)
        self._eval_function = load_hook("eval_function_path", args.eval_function_path)
        self._replay = config.debug.load_debug_rollout_data
        if self._rollout_function.function is generate_rollout and not self._replay:
            preflight.check_training_flags(args)
        self._source = self._open_data_source()
        self._validation = self._load_validation()
        self._check_data()
        check_teachers(config, args)
        self._adopt_run_length()
        if not config.debug.debug_train_only:  # last, because SGLang's parser takes seconds to import
            vars(args).update(
                {key: value for key, value in plugin_attributes(config).items() if key not in config.custom}
            )
        self._attach_source()
        preflight.warn_of_uncorrected_staleness(args)

    @property
    def dataset_size(self) -> int:
        """Prompts per epoch, without the held-out ones; 0 if the data source does not say."""
        return len(self._source) if hasattr(self._source, "__len__") else 0

    def connect(self, engines: Engines | None) -> None:
        if engines is not None:
            self._state.connect(engines)
            self._check_window()
        self._driver.engines = engines

    def producer(self, asynchronous: bool) -> Producer:
        return Producer(self._driver, self._config, asynchronous)

    def generate(self, rollout_id: int) -> RolloutResult:
        """Blocks. It may run on a worker thread while the main thread trains or saves."""
        return self._driver.generate(rollout_id)

    def evaluate(self, rollout_id: int) -> Metrics:
        """Waits for a running rollout first. Empty when there are no engines to evaluate with."""
        return self._driver.evaluate(rollout_id).metrics if self._evaluates else {}

    def to_sequences(self, samples: list[Sample]) -> list[TrainSequence]:
        return conversion.to_sequences(samples, self._args, self._config)

    def validation_sequences(self) -> list[TrainSequence]:
        return self._validation

    def save(self, rollout_id: int) -> None:
        """Stores the data position and the buffer as they were right after that rollout was generated.

        A stream is always further on. Its position is stored as it is now, with the prompts that are not used up.
        """
        with self._driver.holding():
            stream = self._driver.stream
            write_untrained(self._args.save, rollout_id, stream.untrained(rollout_id) if stream else [])
            if stream:
                self._checkpoints.after_rollout(rollout_id)
            self._checkpoints.save(rollout_id)

    def load(self, rollout_id: int) -> None:
        """Goes on from after that rollout; -1 on a fresh run."""
        self._checkpoints.load(rollout_id)
        if rollout_id >= 0 and self._args.load and (groups := read_untrained(self._args.load, rollout_id)):
            logger.info("%d prompts that were started and not trained on come first", len(groups))
            if self._state.stream and self._rollout_function.function is generate_rollout:
                self._state.stream.give_back(groups)
            else:
                name = f"--data-source-path {self._args.data_source_path}, taking back the checkpoint's prompts,"
                Hook(name, lambda: self._source.add_samples(groups))()

    def rewind(self, rollout_id: int, folder: str | Path | None) -> None:
        """Puts the data back to that checkpoint, or with -1 to the start. The producer must have ended."""
        if stream := self._state.stream:
            stream.stop()
        self._state.stream = None
        self._args.load = None if folder is None else str(folder)
        self._source = self._open_data_source()  # the only way to reset a user's own
        if self._args.val_size and not self._args.val_data:
            self._source.hold_out(self._config.eval.held_out_rows(self.dataset_size))
        self._attach_source()
        self.load(rollout_id)

    def close(self) -> None:
        """Cancels a running rollout or evaluation, whose caller gets a JobError."""
        self._driver.close()
        math_checker.stop_workers()
        GenerateState.clear_instance()

    @property
    def _evaluates(self) -> bool:
        return not self._config.debug.debug_train_only and self._eval_function.function is not sft.generate_rollout

    @property
    def _known_prompts(self) -> Sequence[Prompt]:
        """A subclass of the data source may rewrite its prompts as it serves them."""
        return self._source.stream.prompts if type(self._source).__module__ == RolloutDataSource.__module__ else []

    @property
    def _known_eval_sets(self) -> list[EvalSet]:
        is_built_in = self._evaluates and self._eval_function.function is generate_rollout
        return self._state.eval_sets if is_built_in and self._args.eval_interval else []

    def _attach_source(self) -> None:
        self._checkpoints = DataCheckpoints(self._source, self._args, self._config.rollout.num_rollout_per_epoch)
        if self._args.fully_async:
            open_stream(self._args, self._source)

    def _generate(self, rollout_id: int) -> RolloutResult:
        checkpoints = self._checkpoints  # a call that cannot be cancelled may outlive a rewind
        self._state.begin(rollout_id)
        if not self._driver.stream:
            checkpoints.before_rollout(rollout_id)
        if self._replay:
            saved = dumps.load_samples(dumps.dump_path(self._replay, rollout_id))
            output = dumps.subsample(saved, self._config.debug.load_debug_rollout_data_subsample)
        else:
            output = self._rollout_function(self._args, rollout_id, self._source, evaluation=False)
        if not self._driver.stream:
            checkpoints.after_rollout(rollout_id)
        nested, metrics = (output.samples, output.metrics) if isinstance(output, RolloutFnTrainOutput) else (output, {})
        samples = list(flatten([nested]))
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise JobError(f"{self._rollout_function.name} must return samples, not {nested!r:.80}")
        return self._screened(RolloutResult(samples, metrics or {}))

    def _screened(self, rollout: RolloutResult) -> RolloutResult:
        args, function = self._args, self._rollout_function
        if function.function in (generate_rollout, sft.generate_rollout) or self._replay:
            return rollout
        rules = None  # the conversion to sequences names a bad sample just as well, but cannot drop it
        if args.max_failed_group_share and not args.custom_convert_samples_to_train_data_path:
            rules = sample_rules(args)
            rules = replace(rules, any_reward=rules.any_reward or args.loss_type != "policy_loss")
        samples, failed = without_bad_groups(
            rollout.samples, function.name, rules, args.n_samples_per_prompt, args.max_failed_group_share
        )
        if failed:
            failed += int(rollout.metrics.get("rollout/failed_groups", 0))
            return RolloutResult(samples, rollout.metrics | {"rollout/failed_groups": failed})
        return rollout

    def _evaluate(self, rollout_id: int) -> RolloutResult:
        self._state.begin(rollout_id)
        output = self._eval_function(self._args, rollout_id, self._source, evaluation=True)
        output = output if isinstance(output, RolloutFnEvalOutput) else RolloutFnEvalOutput(output)
        if not isinstance(output.data, dict):
            raise JobError(f"{self._eval_function.name} must return a dict by set name, not {output.data!r:.80}")
        metrics = reports.eval_metrics(self._args, rollout_id, output)
        for name, result in output.data.items():
            append_samples(self._config, rollout_id, result.get("samples") or (), eval_set=str(name))
        return RolloutResult([each for result in output.data.values() for each in result.get("samples") or ()], metrics)

    def _open_data_source(self) -> Any:
        hook = load_hook("data_source_path", self._args.data_source_path)
        try:
            source = hook.function(self._args)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{hook.name} failed: {describe_exception(error)}") from None
        needed = ["get_samples", "save", "load", *["add_samples"] * self._args.partial_rollout]
        if missing := [method for method in needed if not hasattr(source, method)]:
            raise UsageError(f"{hook.name} lacks the methods {', '.join(missing)}")
        if self._args.partial_rollout and type(source).add_samples is RolloutDataSource.add_samples:
            raise UsageError(f"--partial-rollout needs a data source with a buffer, which {hook.name} is not")
        return source

    def _load_validation(self) -> list[TrainSequence]:
        args = self._args
        if args.val_data:
            source, prompts = f"--val-data {args.val_data}", load_training_prompts(args, "--val-data", args.val_data)
        elif args.val_size:
            if not isinstance(self._source, RolloutDataSource):
                raise UsageError("--val-size cannot take rows from a custom data source; give --val-data")
            source = f"--prompt-data {args.prompt_data}"
            prompts = self._source.hold_out(self._config.eval.held_out_rows(self.dataset_size))
        else:
            return []
        sft.check_conversations(args, prompts, source)
        return conversion.validation_sequences(sft.tokenise_conversations(args, prompts, source), self._config)

    def _check_data(self) -> None:
        args = self._args
        if self._replay:
            self._check_replay(self._replay)
            return
        prompts = self._known_prompts
        if self._rollout_function.function is sft.generate_rollout:
            sft.check_conversations(args, prompts, f"--prompt-data {args.prompt_data}")
        if self._rollout_function.function is generate_rollout:
            preflight.check_training_prompts(args, prompts)
        for eval_set in self._known_eval_sets:
            preflight.check_eval_set(args, eval_set)
        if self._rollout_function.function is generate_rollout and not args.custom_generate_function_path:
            _ = self._state.tokenizer
        if 0 < len(prompts) < args.rollout_batch_size:
            logger.warning("Prompts will repeat within a rollout: there are only %d", len(prompts))

    def _check_window(self) -> None:
        if window := http.policy.window:
            prompts = self._known_prompts if self._rollout_function.function is generate_rollout else []
            preflight.check_window(self._args, window, prompts, self._known_eval_sets)

    def _check_replay(self, template: str) -> None:
        first = dumps.dump_path(template, self._args.start_rollout_id or 0)
        if not self._args.load and not first.is_file():  # a resumed job starts at an id that is not known yet
            raise UsageError(f"--load-debug-rollout-data: {first} does not exist")

    def _adopt_run_length(self) -> None:
        self._config = self._config.with_dataset_size(self.dataset_size)
        self._args.num_rollout = self._config.rollout.num_rollout
        self._args.num_rollout_per_epoch = self._config.rollout.num_rollout_per_epoch
