"""Whether the flags for schedulers and for the best checkpoints can do what they say."""

import re
from collections.abc import Iterator

from slimecp.config.job import FLAGS, Config
from slimecp.config.sections.generation import BUILT_IN_ROLLOUT, SFT_ROLLOUT

_OF_A_SET = r"|-truncated_ratio|/truncated_ratio|/repetition_frac|/response_len/(mean|median|min|max)|/reward/.+"


def saving_problems(config: Config) -> Iterator[str]:
    options = config.checkpoint
    for key in ("auto_resume", "exit_duration_in_mins", "keep_best_checkpoints"):
        if getattr(options, key) and not options.save:
            yield f"{FLAGS[key].name} needs --save, or the job could not go on from where it ends"
    if options.keep_best_checkpoints:
        if not (options.best_checkpoint_metric and config.eval.eval_interval):
            yield "--keep-best-checkpoints needs --best-checkpoint-metric and --eval-interval"
        else:
            yield from _metric_problems(config, options.best_checkpoint_metric)


def _metric_problems(config: Config, metric: str) -> Iterator[str]:
    hooks, datasets = config.hooks, config.eval.datasets
    if hooks.eval_function_path not in (BUILT_IN_ROLLOUT, SFT_ROLLOUT) or hooks.custom_eval_rollout_log_function_path:
        return  # the user's code names its metrics
    names = ["eval/val_loss", "eval/val_sample_loss"] * bool(config.eval.val_data or config.eval.val_size)
    for each in datasets:
        sizes = range(each.n_samples_per_eval_prompt.bit_length() * config.tracking.log_passrate)
        names += [f"eval/{each.name}", *(f"eval/{each.name}-pass@{1 << power}" for power in sizes)]
    if metric not in names and not any(
        re.fullmatch(f"eval/{re.escape(e.name)}({_OF_A_SET})", metric) for e in datasets
    ):
        yield f"--best-checkpoint-metric {metric} is not logged by this job's evaluations. They log {', '.join(names)}"
