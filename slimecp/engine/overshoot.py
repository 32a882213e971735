"""Runs in an engine with a draft, and keeps a recurrent state that ran past a request's end out of the prefix cache.

One pass may accept tokens beyond the stop. SGLang drops them, but under its `no_buffer` strategy it files the state
that has seen them under the tokens before them. The next turn of that conversation would continue from there.
"""

from typing import Any


def skip_states_past_the_end() -> None:
    """Call before the scheduler starts."""
    from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent

    prepare = MambaComponent.prepare_for_caching_req

    def cacheable_length(self: Any, req: Any, insert_params: Any, token_ids_len: int, is_finished: bool) -> Any:
        if is_finished and not self.cache.enable_mamba_extra_buffer and req.kv.kv_committed_len > token_ids_len:
            return 0
        return prepare(self, req, insert_params, token_ids_len, is_finished)

    MambaComponent.prepare_for_caching_req = cacheable_length
