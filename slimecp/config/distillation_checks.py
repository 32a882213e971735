"""Distillation flags that are missing or contradict each other."""

from collections.abc import Iterator

from slimecp.config.job import Config
from slimecp.config.sections.distillation import TEACHER_POST_PROCESS, TEACHER_REWARD


def distillation_problems(config: Config) -> Iterator[str]:
    options, algorithm = config.distillation, config.algorithm
    if options.use_opd and options.opd_type is None:
        yield "--use-opd needs --opd-type sglang or megatron"
    if options.use_opd and (algorithm.loss_type == "sft_loss" or not algorithm.compute_advantages_and_returns):
        yield "--use-opd changes advantages, and this job computes or uses none"
    if options.trainer_runs_teacher and not options.opd_teacher_load:
        yield "--opd-type megatron needs --opd-teacher-load"
    if options.opd_teacher_load and not options.trainer_runs_teacher:
        yield "--opd-teacher-load needs --use-opd --opd-type megatron"
    if options.opd_teacher_urls and options.trainer_runs_teacher:
        yield "--opd-teacher-urls needs --opd-type sglang"
    pairs = [each.partition("=") for each in options.opd_teacher_urls or ()]
    frozen = config.fleets.frozen
    if not all(name and (url.startswith(("http://", "https://")) or url in frozen) for name, _, url in pairs):
        models = f", or maths=MODEL with a frozen model of --sglang-config: {', '.join(frozen)}" * bool(frozen)
        yield f"--opd-teacher-urls takes pairs such as maths=http://HOST:PORT/generate{models}"
    elif len({name for name, _, _ in pairs}) < len(pairs):
        yield "--opd-teacher-urls gives a name twice"


def teacher_problems(config: Config) -> Iterator[str]:
    """What a real run needs beyond a plan."""
    options, hooks = config.distillation, config.hooks
    if hooks.custom_rm_path in TEACHER_REWARD:
        if not (config.reward.rm_url or options.opd_teacher_urls):
            yield f"--custom-rm-path {hooks.custom_rm_path} needs --rm-url, the teacher server's /generate address"
        if not (hooks.custom_reward_post_process_path or hooks.custom_convert_samples_to_train_data_path):
            yield f"{hooks.custom_rm_path} needs --custom-reward-post-process-path {TEACHER_POST_PROCESS[0]}"
    reads_teacher = (
        options.use_opd or hooks.custom_advantage_function_path or config.algorithm.loss_type == "custom_loss"
    )
    if hooks.custom_reward_post_process_path in TEACHER_POST_PROCESS and not reads_teacher:
        yield f"{hooks.custom_reward_post_process_path} gives every sample the reward 0, so it needs --use-opd"
    has_plugin = any(key.endswith("_path") and key in vars(hooks) for key in config.given)
    if options.use_opd and options.opd_type == "sglang" and not (has_plugin or config.debug.load_debug_rollout_data):
        yield f"--opd-type sglang: nothing fills teacher_log_probs; give --custom-rm-path {TEACHER_REWARD[0]}"
