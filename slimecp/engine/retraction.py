"""Runs in an engine, and keeps the experts that a request's tokens were sampled with when it is retracted.

SGLang stores routed experts by cache slot, and reads them as a request ends. A retraction, for a weight sync or for
want of memory, frees the slots, and the prefill that follows fills in what the weights choose by then.
"""

from typing import Any


def keep_routed_experts() -> None:
    """Call before the scheduler starts."""
    import torch
    from sglang.srt.managers import schedule_batch
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
    from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

    release, collect = schedule_batch.release_req, SchedulerBatchResultProcessor._maybe_collect_routed_experts

    def keep_and_release(*, req: Any, req_to_token_pool: Any, **options: Any) -> Any:
        capturer = get_global_experts_capturer()
        if capturer is not None and req.return_routed_experts and req.output_ids:
            kept = vars(req).setdefault("kept_experts", [])
            start = req.routed_experts_start_len + sum(map(len, kept))
            length = len(req.origin_input_ids) + len(req.output_ids)
            if start < length - 1:  # else it has sampled nothing since, and its slots may not be filled yet
                kept.append(capturer.get_topk(req.kv.req_pool_idx, length, req_to_token_pool, start).to(torch.int16))
        return release(req=req, req_to_token_pool=req_to_token_pool, **options)

    def collect_and_restore(processor: Any, req: Any) -> None:
        collect(processor, req)
        if req.routed_experts is not None and (kept := vars(req).get("kept_experts")):
            rows = torch.cat(kept)[: len(req.routed_experts)]
            req.routed_experts[: len(rows)] = rows

    schedule_batch.release_req = keep_and_release
    SchedulerBatchResultProcessor._maybe_collect_routed_experts = collect_and_restore
