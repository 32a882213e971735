"""Where a rollout's samples come from: the built-in function, SFT, files that are replayed, or the user's function."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slimecp.data.prompts import Prompt
from slimecp.data.source import DataSource
from slimecp.errors import JobError, UsageError
from slimecp.generation import conversion, dumps, preflight, sft
from slimecp.generation.evaluation import EvalSet
from slimecp.generation.groups.returned import mark_groups, without_bad_groups
from slimecp.generation.metrics import Metrics
from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput, generate_rollout
from slimecp.generation.state import GenerateState
from slimecp.generation.window import Window
from slimecp.hooks.loading import Hook, check_hooks, load_hook
from slimecp.sample import Group, Sample, flatten
from slimecp.tracking.samples_file import DroppedGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutResult:
    samples: list[Sample]
    metrics: Metrics
    dropped: Sequence[DroppedGroup] = ()


class Source:
    """A function with slime's signature. The checks raise UsageError, and get each set's `args` and known prompts."""

    evaluates = True

    def __init__(self, args: Namespace, function: Hook) -> None:
        self._args, self._function = args, function

    def check_flags(self) -> None:
        """Before the data is read."""

    def check(self, args: Namespace, prompts: Sequence[Prompt]) -> None:
        """Before any worker starts."""
        if 0 < len(prompts) < args.rollout_batch_size and not args.prompt_sets:
            logger.warning("Prompts will repeat within a rollout: there are only %d", len(prompts))

    def check_window(self, args: Namespace, prompts: Sequence[Prompt], window: Window) -> None:
        """Once the engines are up, which alone know how large their cache came out."""

    def next(self, rollout_id: int, data_source: DataSource) -> RolloutResult:
        output = self._function(self._args, rollout_id, data_source, evaluation=False)
        nested, metrics = (output.samples, output.metrics) if isinstance(output, RolloutFnTrainOutput) else (output, {})
        samples = self._samples_in(nested)
        mark_groups(self._args, nested)
        return RolloutResult(samples, metrics or {})

    def take_back(self, groups: list[Group], data_source: DataSource) -> None:
        """The prompts that a checkpoint's stream had started and not trained on."""
        name = f"--data-source-path {self._args.data_source_path}, taking back the checkpoint's prompts,"
        Hook(name, lambda: data_source.add_samples(groups))()

    @property
    def eval_sets(self) -> list[EvalSet]:
        """Those that `evaluate` is known to generate for."""
        return []

    def evaluate(self, rollout_id: int, data_source: DataSource) -> RolloutFnEvalOutput:
        output = self._function(self._args, rollout_id, data_source, evaluation=True)
        output = output if isinstance(output, RolloutFnEvalOutput) else RolloutFnEvalOutput(output)
        if not isinstance(output.data, dict):
            raise JobError(f"{self._function.name} must return a dict by set name, not {output.data!r:.80}")
        return output

    def _samples_in(self, nested: Any) -> list[Sample]:
        samples = list(flatten([nested]))
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise JobError(f"{self._function.name} must return samples, not {nested!r:.80}")
        return samples


class Generated(Source):
    def check_flags(self) -> None:
        preflight.check_training_flags(self._args)

    def check(self, args: Namespace, prompts: Sequence[Prompt]) -> None:
        check_hooks(args)
        preflight.check_training_prompts(args, prompts)
        if not args.custom_generate_function_path:
            _ = GenerateState(self._args).tokenizer
        super().check(args, prompts)

    def check_window(self, args: Namespace, prompts: Sequence[Prompt], window: Window) -> None:
        preflight.check_training_window(args, prompts, window)

    def take_back(self, groups: list[Group], data_source: DataSource) -> None:
        if stream := GenerateState(self._args).stream:
            stream.give_back(groups)
        else:
            super().take_back(groups, data_source)

    @property
    def eval_sets(self) -> list[EvalSet]:
        return GenerateState(self._args).eval_sets if self._args.eval_interval else []


class Supervised(Source):
    evaluates = False

    def check(self, args: Namespace, prompts: Sequence[Prompt]) -> None:
        sft.check_conversations(args, prompts, f"--prompt-data {args.prompt_data}")
        super().check(args, prompts)


class Replayed(Source):
    def check(self, args: Namespace, prompts: Sequence[Prompt]) -> None:
        first = dumps.dump_path(self._args.load_debug_rollout_data, self._args.start_rollout_id or 0)
        if not self._args.load and not first.is_file():  # a resumed job starts at an id that is not known yet
            raise UsageError(f"--load-debug-rollout-data: {first} does not exist")

    def next(self, rollout_id: int, data_source: DataSource) -> RolloutResult:
        saved = dumps.load_samples(dumps.dump_path(self._args.load_debug_rollout_data, rollout_id))
        samples = self._samples_in(dumps.subsample(saved, self._args.load_debug_rollout_data_subsample))
        conversion.settle_all_images(samples, self._args, "--load-debug-rollout-data")
        return RolloutResult(samples, {})


class UsersFunction(Source):
    def next(self, rollout_id: int, data_source: DataSource) -> RolloutResult:
        rollout = super().next(rollout_id, data_source)
        samples, drops = without_bad_groups(self._args, rollout.samples, self._function.name)
        conversion.settle_all_images(samples, self._args, self._function.name)
        totals = {name: count + rollout.metrics.get(name, 0) for name, count in drops.items()}
        return RolloutResult(samples, rollout.metrics | totals)


_BUILT_IN = ((generate_rollout, Generated), (sft.generate_rollout, Supervised))


def training_source(args: Namespace) -> Source:
    function = load_hook("rollout_function_path", args.rollout_function_path)
    return Replayed(args, function) if args.load_debug_rollout_data else _source_of(args, function)


def evaluation_source(args: Namespace) -> Source | None:
    """None if there are no engines, or the function cannot evaluate."""
    source = _source_of(args, load_hook("eval_function_path", args.eval_function_path))
    return source if source.evaluates and not args.debug_train_only else None


def _source_of(args: Namespace, hook: Hook) -> Source:
    return next((kind for function, kind in _BUILT_IN if hook.function is function), UsersFunction)(args, hook)
