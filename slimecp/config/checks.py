"""Flags that are missing, refused or contradict each other, and files that are not there."""

import os
import re
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slimecp.blocks import Moe
from slimecp.config.distillation_checks import distillation_problems, teacher_problems
from slimecp.config.engine_groups import evaluation_group
from slimecp.config.job import FLAGS, Config
from slimecp.config.saving_checks import saving_problems
from slimecp.config.sections.generation import BUILT_IN_DATA_SOURCE, BUILT_IN_ROLLOUT, SFT_ROLLOUT

_ROW_SLICE = re.compile(r"@\[[^\]]*\]$")


def refusals(given: dict[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        item = FLAGS[key]
        if item.options.accepted is not None and value not in item.options.accepted:
            words = () if item.kind is bool else value if item.takes_list else (value,)
            yield f"{' '.join(map(str, (item.name, *words)))} is refused: {item.options.help}"


def training_problems(config: Config) -> Iterator[str]:
    """Contradictions in what the trainer is asked to do."""
    algorithm, optimizer, hooks = config.algorithm, config.optimizer, config.hooks
    if config.model.bf16 and config.model.fp32:
        yield "--bf16 and --fp32 exclude each other"
    if algorithm.advantage_estimator.startswith("reinforce") and not algorithm.normalize_advantages:
        yield f"--advantage-estimator {algorithm.advantage_estimator} needs --normalize-advantages"
    if algorithm.kl_coef and algorithm.kl_loss_coef:
        yield "--kl-coef and --kl-loss-coef cannot both be non-zero"
    if algorithm.use_tis and algorithm.use_rollout_logprobs:
        yield "--use-tis and --use-rollout-logprobs exclude each other"
    if algorithm.tis_clip_low > algorithm.tis_clip:
        yield f"--tis-clip-low {algorithm.tis_clip_low} exceeds --tis-clip {algorithm.tis_clip}"
    if algorithm.get_mismatch_metrics and not hooks.custom_tis_function_path:
        yield "--get-mismatch-metrics needs --custom-tis-function-path"
    if algorithm.loss_type == "policy_loss" and not algorithm.compute_advantages_and_returns:
        yield "--disable-compute-advantages-and-returns needs --loss-type sft_loss or custom_loss"
    if algorithm.loss_type == "custom_loss" and not hooks.custom_loss_function_path:
        yield "--loss-type custom_loss needs --custom-loss-function-path"
    yield from distillation_problems(config)
    if config.routing.use_routing_replay and config.known_architecture and config.architecture.find(Moe) is None:
        yield "--use-routing-replay and --use-rollout-routing-replay need a model with experts"
    if optimizer.min_lr > optimizer.lr:
        yield f"--min-lr {optimizer.min_lr} exceeds --lr {optimizer.lr}"
    if optimizer.lr_warmup_init > optimizer.lr:
        yield f"--lr-warmup-init {optimizer.lr_warmup_init} exceeds --lr {optimizer.lr}"
    if optimizer.lr_warmup_fraction is not None and optimizer.lr_warmup_iters:
        yield "--lr-warmup-fraction and --lr-warmup-iters exclude each other"
    if optimizer.lr_decay_style == "WSD" and optimizer.lr_wsd_decay_iters is None:
        yield "--lr-decay-style WSD needs --lr-wsd-decay-iters"
    if "bf16" in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype) and not optimizer.use_precision_aware_optimizer:
        yield "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype needs --use-precision-aware-optimizer"


def flag_problems(config: Config) -> Iterator[str]:
    """Contradictions in the rest of the job. They need no file and no further flag to show, so a plan has them too."""
    yield from _sampling_problems(config)
    yield from _streaming_problems(config)
    yield from length_problems(config)
    yield from _validation_problems(config)
    yield from _naming_problems(config)
    yield from _profiling_problems(config)


def _profiling_problems(config: Config) -> Iterator[str]:
    first, end, rollout = config.debug.profile_step_start, config.debug.profile_step_end, config.rollout
    if first is None:
        if end is not None:
            yield "--profile-step-end needs --profile-step-start"
    elif end is not None and end <= first:
        yield f"--profile-step-end {end} must be above --profile-step-start {first}: it is not traced itself"
    elif config.debug.profile_dir and rollout.num_epoch is None and 0 < (rollout.num_rollout or 0) <= first:
        yield f"--profile-step-start {first} counts from 0, so it must be below --num-rollout {rollout.num_rollout}"


def _sampling_problems(config: Config) -> Iterator[str]:
    rollout, debug = config.rollout, config.debug
    if rollout.over_sampling_batch_size < rollout.rollout_batch_size:
        yield (
            f"--over-sampling-batch-size {rollout.over_sampling_batch_size} is below "
            f"--rollout-batch-size {rollout.rollout_batch_size}"
        )
    if rollout.rollout_top_k == 0 or config.eval.eval_top_k == 0:
        yield "--rollout-top-k and --eval-top-k must be positive, or -1 for no limit"
    if (config.reward.rm_type or "").endswith("remote_rm") and not config.reward.rm_url:
        yield "--rm-type remote_rm needs --rm-url"
    if debug.debug_train_only and debug.debug_rollout_only:
        yield "--debug-rollout-only excludes --debug-train-only and --load-debug-rollout-data"
    if rollout.num_epoch and not config.data.rollout_global_dataset:
        yield "--num-epoch cannot count prompts under --disable-rollout-global-dataset; give --num-rollout"


def _streaming_problems(config: Config) -> Iterator[str]:
    rollout, cluster = config.rollout, config.cluster
    if not rollout.fully_async:
        return
    if cluster.colocate or cluster.offload_rollout:
        sharing = "--colocate" if cluster.colocate else "--offload and --offload-rollout"
        yield f"--fully-async generates while it trains, so the engines must keep their GPUs: remove {sharing}"
    if rollout.pause_generation_mode == "abort":
        yield "--pause-generation-mode abort is refused with --fully-async: every sync would end the long samples"
    if rollout.async_max_concurrent_samples < rollout.n_samples_per_prompt:
        yield (
            f"--async-max-concurrent-samples {rollout.async_max_concurrent_samples} is less than one group of "
            f"--n-samples-per-prompt {rollout.n_samples_per_prompt}"
        )
    if config.hooks.rollout_function_path == SFT_ROLLOUT or config.debug.load_debug_rollout_data:
        yield "--fully-async has nothing to generate in SFT or in a replay"


def length_problems(config: Config) -> Iterator[str]:
    prompt, context = config.rollout.rollout_max_prompt_len, config.rollout.rollout_max_context_len
    if prompt and context and prompt >= context:
        yield f"--rollout-max-prompt-len {prompt} must be below --rollout-max-context-len {context}"


def _validation_problems(config: Config) -> Iterator[str]:
    settings = config.eval
    validates = settings.val_data or settings.val_size
    if settings.val_data and settings.val_size:
        yield "--val-data and --val-size exclude each other"
    if settings.val_size and settings.val_size > 1 and not settings.val_size.is_integer():
        yield f"--val-size {settings.val_size} must be a whole number of rows, or a share below 1"
    if validates and config.algorithm.loss_type != "sft_loss":
        yield "--val-data and --val-size need --loss-type sft_loss; for RL give --eval-prompt-data"
    if validates and settings.eval_interval is None:
        yield "--val-data and --val-size need --eval-interval"


def _naming_problems(config: Config) -> Iterator[str]:
    checkpoint, debug = config.checkpoint, config.debug
    if checkpoint.save_interval and not (checkpoint.save or checkpoint.save_hf):
        yield "--save-interval needs --save"
    templates = {
        "--save-hf": checkpoint.save_hf,
        "--save-debug-rollout-data": debug.save_debug_rollout_data,
        "--load-debug-rollout-data": debug.load_debug_rollout_data,
        "--save-debug-train-data": debug.save_debug_train_data,
        "--load-forge-rollout-data": config.hooks.load_forge_rollout_data,
    }
    for name, template in templates.items():
        try:
            (template or "").format(rollout_id=0, **({"rank": 0} if name == "--save-debug-train-data" else {}))
        except (KeyError, IndexError, ValueError, AttributeError, TypeError):
            yield f"{name} {template} may hold no braces but {{rollout_id}}"


def run_problems(config: Config) -> Iterator[str]:
    """What a real run needs beyond a plan: required flags, files and packages."""
    if config.model.gdn_backend == "fla" and (config.device == "cpu" or find_spec("fla") is None):
        yield "--gdn-backend fla needs a GPU and the fla-core package"
    model = config.known_architecture
    if model and model.engine_problem and not config.debug.debug_train_only:
        yield (
            f"--hf-checkpoint {config.checkpoint.hf_checkpoint} cannot generate: {model.engine_problem}. Train it on "
            "given data, with --debug-train-only and --loss-type sft_loss"
        )
    yield from _rollout_problems(config)
    yield from teacher_problems(config)
    yield from _eval_problems(config)
    yield from _output_problems(config)
    yield from saving_problems(config)


def _rollout_problems(config: Config) -> Iterator[str]:
    rollout, hooks, debug = config.rollout, config.hooks, config.debug
    if "rollout_batch_size" not in config.given:
        yield "--rollout-batch-size is required"
    if not config.given & {"num_rollout", "num_epoch"}:
        yield "--num-rollout or --num-epoch is required"
    if debug.load_debug_rollout_data:
        return
    reads_prompts = config.data.rollout_global_dataset and hooks.data_source_path == BUILT_IN_DATA_SOURCE
    yield from data_problems(config, required=reads_prompts)
    if hooks.rollout_function_path != BUILT_IN_ROLLOUT:
        return
    if not config.data.rollout_global_dataset:
        yield "--disable-rollout-global-dataset needs a --rollout-function-path that finds its own prompts"
    sets = config.data.sets
    if hooks.custom_generate_function_path or (sets and all(each.custom_generate_function_path for each in sets)):
        return
    if debug.debug_train_only:
        yield "--debug-train-only starts no engines, so it needs --rollout-function-path or --load-debug-rollout-data"
    elif rollout.rollout_max_response_len is None:
        yield "--rollout-max-response-len is required"


def data_problems(config: Config, required: bool = True) -> Iterator[str]:
    if config.data.prompt_data is None:
        if required and not config.data.prompt_config:
            yield "--prompt-data is required"
    elif required:
        for path in [each.path for each in config.data.sets] or [config.data.prompt_data]:
            yield from _missing_file("--prompt-config" if config.data.prompt_config else "--prompt-data", path)


def _eval_problems(config: Config) -> Iterator[str]:
    settings = config.eval
    validates = settings.val_data or settings.val_size
    if settings.val_data:
        yield from _missing_file("--val-data", settings.val_data)
    if settings.eval_interval is None:
        return
    if evaluation_group(config) and not config.checkpoint.save:
        yield "--eval-num-gpus needs --save, where the weights wait for their evaluation"
    if not (validates or config.given & {"eval_prompt_data", "eval_config", "eval_function_path"}):
        yield "--eval-interval needs --eval-prompt-data, --eval-config, --val-data or --val-size"
    for dataset in settings.datasets:
        source = "--eval-config" if settings.eval_config else "--eval-prompt-data"
        yield from _missing_file(f"{source} {dataset.name}", dataset.path)


def _output_problems(config: Config) -> Iterator[str]:
    checkpoint, debug = config.checkpoint, config.debug
    sources = [name for name in (checkpoint.hf_checkpoint, checkpoint.ref_load) if name]
    if checkpoint.save_hf and Path(checkpoint.save_hf).resolve() in [Path(n).expanduser().resolve() for n in sources]:
        yield f"--save-hf {checkpoint.save_hf} would overwrite --hf-checkpoint or --ref-load"
    if checkpoint.load and os.path.isfile(checkpoint.load):
        yield f"--load {checkpoint.load} is a file; give the checkpoint's folder"
    folders = {
        "--save": checkpoint.save,
        "--critic-save": config.critic.critic_save if config.algorithm.use_critic else None,
        "--save-hf": checkpoint.save_hf,
        "--dump-details": debug.dump_details,
        "--profile-dir": debug.profile_dir,
        "--update-weight-disk-dir": config.cluster.update_weight_disk_dir,
        "--save-debug-rollout-data": os.path.dirname(debug.save_debug_rollout_data or ""),
        "--save-debug-train-data": os.path.dirname(debug.save_debug_train_data or ""),
    }
    for name, folder in folders.items():
        if folder:
            yield from _unwritable_folder(name, Path(folder))
    if "metrics_file" in config.given and (metrics := config.tracking.metrics_file):
        if os.path.isdir(metrics):
            yield f"--metrics-file {metrics} is a folder"
        elif not os.path.exists(metrics):
            yield from _unwritable_folder("--metrics-file", Path(metrics).parent)


def _missing_file(name: str, path: str) -> Iterator[str]:
    file = _ROW_SLICE.sub("", path)
    if os.path.isdir(file):
        yield f"{name} {file} is a folder, not a file"
    elif not os.path.exists(file):
        yield f"{name} {file}: no such file"


def _unwritable_folder(name: str, folder: Path) -> Iterator[str]:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        yield f"{name} {folder}: {existing} is not a folder"
        return
    try:  # permission bits do not tell of a quota or of an odd file system
        os.rmdir(tempfile.mkdtemp(prefix=".slimecp-", dir=existing))
    except OSError as error:
        yield f"{name} {folder}: cannot write in {existing} ({error.strerror})"
