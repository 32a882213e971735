"""A plan as a table for people, and as JSON."""

from collections import Counter
from dataclasses import asdict, fields
from typing import Any

from slimecp.blocks import GatedDeltaNet, Moe
from slimecp.blocks.moe import ROUTING_IMBALANCE
from slimecp.planner import estimate
from slimecp.planner.engine_report import engine_json, engine_lines
from slimecp.planner.estimate import GIB, StagePlan, Usage
from slimecp.planner.plan import Plan
from slimecp.planner.recomputation import USABLE
from slimecp.planner.time_report import fastest_lines, time_json, time_lines
from slimecp.planner.tower import tower_assumption
from slimecp.planner.workload import samples_on_one_prompt, shared_prompt, token_budget

_FORMAT_VERSION = 1


def plan_json(plan: Plan) -> dict[str, Any]:
    stages = [
        {
            "layers": stage.layers,
            "micro_batches_in_flight": stage.in_flight,
            "peak_gib": _gib(stage.peak),
            "host_gib": _gib(stage.host_bytes),
            "phases": {
                name: {f"{term}_gib": _gib(size) for term, size in (asdict(usage) | {"total": usage.total}).items()}
                for name, usage in stage.phases.items()
            },
        }
        for stage in plan.stages
    ]
    return {
        "format_version": _FORMAT_VERSION,
        "fits": plan.fits,
        "peak_gib": _gib(plan.peak),
        "gpu_memory_gib": _gib(plan.capacity),
        "peak_stage": plan.worst[0],
        "peak_phase": plan.worst[1],
        "context_len": plan.context.length,
        "context_source": plan.context.source,
        "micro_batch_tokens": plan.work.micro_batch_tokens,
        "packing_budget_tokens": plan.budget,
        "shared_prompt_tokens": shared_prompt(plan.config, plan.context.length),
        "max_context_len": plan.longest_context,
        "suggestions": [each.flags for each in plan.suggestions],
        **time_json(plan),
        "stages": stages,
        **engine_json(plan),
        "assumptions": _assumptions(plan),
    }


def plan_text(plan: Plan) -> str:
    assumptions = [f"- {line}" for line in _assumptions(plan)]
    blocks = [_job(plan) + engine_lines(plan), _table(plan), assumptions, time_lines(plan), _verdict(plan)]
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _job(plan: Plan) -> list[str]:
    config, parallel = plan.config, plan.config.parallel
    sizes = {
        "TP": parallel.tensor_model_parallel_size,
        "PP": parallel.pipeline_model_parallel_size,
        "CP": parallel.context_parallel_size,
        "DP": config.data_parallel_size,
    }
    layout = [" x ".join(f"{name}{size}" for name, size in sizes.items())]
    layout += [f"EP{parallel.expert_model_parallel_size}"] * bool(config.architecture.find(Moe))
    layout += ["sequence parallel"] * parallel.sequence_parallel
    layout += [f"{parallel.recompute_granularity or 'no'} recompute", config.dtype]
    return [
        f"Model        {config.checkpoint.hf_checkpoint}",
        f"GPUs         {config.world_size}: {', '.join(layout)}",
        f"Context      {plan.context.length:,} tokens ({plan.context.source})",
        f"Micro-batch  up to {plan.work.micro_batch_tokens:,} tokens{_packing(plan)}{_sharing(plan)}",
    ]


def _packing(plan: Plan) -> str:
    if plan.budget is None:
        return f", in {plan.config.parallel.micro_batch_size} sample(s)"
    return (
        ", packed"
        if plan.budget >= plan.work.micro_batch_tokens
        else f"; shorter samples are packed to {plan.budget:,}"
    )


def _sharing(plan: Plan) -> str:
    if not (prompt := shared_prompt(plan.config, plan.context.length)):
        return ""
    samples = samples_on_one_prompt(plan.config, plan.context.length, prompt)
    return f"; {samples} samples share one copy of a prompt of {prompt:,}"


def _table(plan: Plan) -> list[str]:
    terms = [item.name for item in fields(Usage) if item.name != "engine" or plan.config.cluster.colocate] + ["total"]
    lines = [f"{'GiB per GPU':<16}" + "".join(f"  {term:>7}" for term in terms)]
    for index, stage in enumerate(plan.stages):
        host = f", {stage.host_bytes / GIB:.1f} GiB of host memory per GPU" if stage.host_bytes else ""
        lines.append(f"Stage {index}: {stage.layers} layers, {stage.in_flight} micro-batch(es) in flight{host}")
        for name, usage in stage.phases.items():
            cells = "".join(f"  {getattr(usage, term) / GIB:>{max(len(term), 7)}.1f}" for term in terms)
            lines.append(f"  {name.replace('_', ' '):<14}{cells}{'  <- peak' if (index, name) == plan.worst else ''}")
    return lines


def _assumptions(plan: Plan) -> list[str]:
    config = plan.config
    nccl = f", {size / GIB:g} GiB for NCCL" if (size := estimate.nccl_bytes(config)) else ""
    lines = [
        f"The allowance is {estimate.CUDA_CONTEXT / GIB:g} GiB for the CUDA context{nccl} and "
        f"{estimate.FRAGMENTATION:.0%} of activations and working memory for fragmentation."
    ]
    for index, stage in enumerate(plan.stages):
        if config.parallel.recompute_granularity in ("full", "auto"):
            lines.append(f"Stage {index}, on the largest micro-batch, {_recomputation(stage)}.")
    if config.lora.lora_rank:
        lines.append(
            "Only the float32 adapters have gradients and optimizer state. A reference model is the base itself."
        )
    elif config.algorithm.needs_reference:
        lines.append("The reference model waits in host memory, and is swapped in one parameter at a time.")
    if config.algorithm.use_critic:
        turns = "Each waits on the host while the other works" if config.roles_take_turns else "Both stay on the GPU"
        lines.append(f"The critic is taken to be as large as the actor. {turns}.")
    if config.architecture.tower:
        lines.append(tower_assumption(config))
    if config.critic.megatron_config_path:
        lines.append("`slimecp plan` does not read --megatron-config-path, so it misses the roles' overrides.")
    if config.parallel.expert_model_parallel_size > 1:
        lines.append(f"The busiest rank's experts get {ROUTING_IMBALANCE:g}x an even share of the tokens.")
    if config.loss_may_hold_logits:
        lines.append(
            "Without CP a custom loss may ask for all the logits, and is taken to hold four float32 copies of them."
        )
    if config.architecture.find(GatedDeltaNet) and config.model.gdn_backend not in ("auto", "triton"):
        lines.append(f"GDN layers are planned with the Triton kernels; {config.model.gdn_backend} may need more.")
    if config.hooks.custom_config_path:
        lines.append("`slimecp plan` does not read --custom-config-path, so it misses any flag which that overrides.")
    if config.cluster.colocate:
        lines.append(
            f"An engine keeps {estimate.RESTING_ENGINE / GIB:g} GiB at rest, and at work also "
            f"--sglang-mem-fraction-static of the card ({estimate.ENGINE_SHARE} if not given)."
        )
    elif not config.debug.debug_train_only:
        lines.append("Engines have GPUs of their own, which the table does not cover.")
    return lines


def _recomputation(stage: StagePlan) -> str:
    layers = [names for run in stage.runs if run.recomputed for names in run.kept]
    if not layers:
        return "recomputes nothing"
    counts = Counter(sorted(name.replace("_", " ") for names in layers for name in names))
    kept = ", ".join(f"{name} in {count}" for name, count in counts.items()) or "nothing"
    less = f"; it keeps less than it would like, to stay within {USABLE:.0%} of the card" * bool(stage.forgone)
    return f"recomputes {len(layers)} layers and keeps {kept}{less}"


def _verdict(plan: Plan) -> list[str]:
    stage, phase = plan.worst
    place = f"{phase.replace('_', ' ')} on stage {stage}"
    peak, capacity = f"{plan.peak / GIB:.1f}", f"{plan.capacity / GIB:g} GiB per GPU"
    longest = f"{plan.longest_context:,} tokens" if plan.longest_context else "none"
    packed = ", with a token budget no larger" if token_budget(plan.config) else ""
    reach = f"Longest context that fits with these flags: {longest}{packed if plan.longest_context else ''}."
    if plan.fits:
        return [f"Fits: the peak is {peak} of {capacity}, in {place}.", reach, *fastest_lines(plan)]
    terms = sorted(asdict(plan.stages[stage].phases[phase]).items(), key=lambda item: -item[1])
    largest = ", ".join(f"{term} {size / GIB:.1f}" for term, size in terms[:3])
    lines = [f"Does not fit: {place} needs {peak} of {capacity}. The largest terms: {largest}."] * (
        not plan.trainer_fits
    )
    lines += [f"Does not fit: an engine cannot hold one sample of {plan.context.length:,} tokens."] * (
        not plan.engines_fit
    )
    lines.append(reach)
    if not plan.suggestions:
        return [*lines, "No change of layout or settings makes this context fit."]
    lines.append("Append any one of these, the fastest by estimate first:")
    return lines + [
        f"  {each.peak / GIB:5.1f} GiB {each.seconds:>9,.1f} s  {each.flags}{each.aside}" for each in plan.suggestions
    ]


def _gib(size: int) -> float:
    return round(size / GIB, 3)
