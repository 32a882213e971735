"""The parts from which a plugin builds its own rollout function."""

import contextlib
import functools
import inspect
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

from slimecp.config import EvalDataset
from slimecp.generation import http
from slimecp.generation.evaluation import load_eval_set
from slimecp.generation.groups.judge import Batch, DynamicFilterOutput
from slimecp.generation.groups.oversampling import abort_groups
from slimecp.generation.metrics import Metrics
from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput, carried_over, evaluate_sets
from slimecp.generation.samples import generator
from slimecp.generation.samples.streamed_reply import post_streaming
from slimecp.generation.state import GenerateState
from slimecp.hooks.args import complete_args
from slimecp.hooks.loading import load_hook
from slimecp.sample import Group, Sample

logger = logging.getLogger(__name__)


def call_rollout_fn(
    fn: Callable[..., Any], *args: Any, evaluation: bool, **kwargs: Any
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    output = fn(*args, evaluation=evaluation, **kwargs)
    if isinstance(output, RolloutFnTrainOutput | RolloutFnEvalOutput):
        return output
    return RolloutFnEvalOutput(output) if evaluation else RolloutFnTrainOutput(output)


def call_dynamic_filter(fn: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> DynamicFilterOutput:
    output = True if fn is None else fn(*args, **kwargs)
    return output if isinstance(output, DynamicFilterOutput) else DynamicFilterOutput(keep=bool(output))


def should_drop_dynamic_filter_output(
    output: DynamicFilterOutput, *, remaining_batch_size: int, target_data_size: int
) -> bool:
    return not (output.keep or (output.keep_when_insufficient and remaining_batch_size <= target_data_size))


class MetricGatherer:
    def __init__(self) -> None:
        self._drops = Counter[str]()

    def on_dynamic_filter_drop(self, reason: str | None) -> None:
        if reason:
            self._drops[reason] += 1

    def collect(self) -> Metrics:
        return Batch(filter_drops=self._drops).metrics()


async def abort(args: Namespace, rollout_id: int) -> list[Group]:
    """Ends the groups in `GenerateState.pendings`. Under --partial-rollout, returns them."""
    args, state = complete_args(args), GenerateState(args)
    state.aborted = True
    if state.engines is None:  # outside a job
        with contextlib.suppress(http.RequestError):
            await http.post(get_model_url(args, "", "/abort_request"), {"abort_all": True}, max_retries=1)
    running = {task: state.submitted.get(task, []) for task in state.pendings}
    leftover = await abort_groups(state, running)
    state.pendings = set()
    return carried_over(args, rollout_id, leftover)


async def eval_rollout(args: Namespace, rollout_id: int) -> tuple[RolloutFnEvalOutput, list[Group]]:
    return await evaluate_sets(args), []


async def eval_rollout_single_dataset(
    args: Namespace, rollout_id: int, dataset_cfg: EvalDataset
) -> dict[str, dict[str, Any]]:
    """`dataset_cfg` is one of `args.eval_datasets`, or a changed copy."""
    args = complete_args(args)
    datasets = list(args.eval_datasets or ())
    known = dataset_cfg in datasets
    eval_set = GenerateState(args).eval_sets[datasets.index(dataset_cfg)] if known else load_eval_set(args, dataset_cfg)
    return (await evaluate_sets(args, [eval_set])).data


def get_model_url(args: Namespace, model_name: str, endpoint: str = "/generate") -> str:
    """As in slime, a name that `args.sglang_model_routers` lacks stands for the policy."""
    args = complete_args(args)
    if args.sglang_config and model_name not in ("", "policy", "default", *(args.sglang_model_routers or ())):
        _warn_of_unknown_model(model_name)
    host, port = (args.sglang_model_routers or {}).get(model_name) or (args.sglang_router_ip, args.sglang_router_port)
    return http.router_url(host, port, endpoint)


@functools.cache
def _warn_of_unknown_model(name: str) -> None:
    logger.warning("--sglang-config has no model %r, so get_model_url gives the policy's address", name)


async def generate_streaming(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    state = GenerateState(args)

    async def send(url: str, payload: Any, headers: Any = None) -> Any:
        return await post_streaming(url, payload, headers, is_aborting=lambda: state.aborted)

    return await generator.generate(state.args, state.tokenizer, sample, sampling_params, send=send)


async def apply_rollout_sample_hooks(args: Namespace, value: Any, **kwargs: Any) -> Any:
    """Keeps the nesting of `value`. A hook gets those of the keywords that it takes."""
    args = complete_args(args)
    paths = args.rollout_sample_hook_path or ()
    if isinstance(value, list) and paths:
        return [await apply_rollout_sample_hooks(args, each, **kwargs) for each in value]
    for path in paths:
        hook = load_hook("rollout_sample_hook_path", path)
        parameters = inspect.signature(hook.function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        offered = {"rollout_id": GenerateState(args).rollout_id, "evaluation": False} | kwargs
        result = hook.function(
            args, value, **{key: item for key, item in offered.items() if takes_any or key in parameters}
        )
        result = await result if inspect.isawaitable(result) else result
        if not isinstance(result, Sample | None):
            raise TypeError(f"{hook.name} returned {result!r:.60}, not a Sample or None")
        value = result or value
    return value
