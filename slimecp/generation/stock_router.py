"""The fields of /generate that sglang-router passes on. It drops every other one without a word."""

from collections.abc import Mapping
from typing import Any

_REQUEST = """
    rid text input_ids input_embeds image_data video_data audio_data sampling_params return_logprob
    logprob_start_len top_logprobs_num token_ids_logprob return_text_in_logprobs stream log_metrics
    return_hidden_states modalities session_params lora_path lora_id custom_logit_processor bootstrap_host
    bootstrap_port bootstrap_room bootstrap_pair_key data_parallel_rank conversation_id background priority
    extra_key no_logs custom_labels return_bytes return_entropy
"""
_SAMPLING = """
    max_new_tokens stop stop_token_ids temperature top_p top_k min_p frequency_penalty presence_penalty
    repetition_penalty min_new_tokens n json_schema regex ebnf ignore_eos skip_special_tokens no_stop_trim
    sampling_seed
"""
REQUEST_FIELDS, SAMPLING_FIELDS = frozenset(_REQUEST.split()), frozenset(_SAMPLING.split())


def dropped_fields(payload: Mapping[str, Any]) -> list[str]:
    """Those that ask for something. So not `spaces_between_special_tokens: false`, as fast tokenizers add none."""
    sampling = payload.get("sampling_params")
    sections = [(payload, REQUEST_FIELDS), (sampling if isinstance(sampling, Mapping) else {}, SAMPLING_FIELDS)]
    return [
        name
        for fields, kept in sections
        for name, value in fields.items()
        if name not in kept and value is not None and value is not False
    ]
