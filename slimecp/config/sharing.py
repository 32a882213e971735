"""When samples that begin alike are trained on one copy of that prefix. Packing and the planner both ask here."""

from slimecp.config.job import Config

LEAST_SAVING = 0.1  # of a micro-batch's FLOPs, under `auto`


def sharing_obstacle(config: Config) -> str | None:
    """Why this job can share nothing."""
    parallel = config.parallel
    if config.loss_may_hold_logits and parallel.share_prefixes != "on":
        return "a custom loss without CP may hold the logits of whole samples; `on` shares all the same"
    if not config.packs and parallel.micro_batch_size == 1:
        return "with one sample in each micro-batch; use --use-dynamic-batch-size or a larger --micro-batch-size"
    return None


def may_share(config: Config) -> bool:
    return config.parallel.share_prefixes != "off" and sharing_obstacle(config) is None


def worth_sharing(config: Config, saved_flops: int, unshared_flops: int) -> bool:
    least = 0 if config.parallel.share_prefixes == "on" else LEAST_SAVING
    return saved_flops > 0 and saved_flops >= least * unshared_flops
