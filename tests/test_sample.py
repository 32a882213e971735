import numpy as np
import pytest

from slimecp.sample import Sample


def test_appending_keeps_text_tokens_mask_and_log_probs_in_step():
    sample = Sample(tokens=(1, 2))
    sample.append_response_tokens(tokens=np.array([3]), log_probs=[-1.0], text="a")
    sample.append_response_tokens(tokens=[4, 5], trainable=False, text="b")
    assert (sample.tokens, sample.response, sample.response_length) == ([1, 2, 3, 4, 5], "ab", 3)
    assert (sample.loss_mask, sample.rollout_log_probs, sample.effective_response_length) == ([1, 0, 0], [-1, 0, 0], 1)


def test_names_kept_for_the_lists_see_what_is_appended():
    tokens, mask, log_probs = [1], [], []
    sample = Sample(tokens=tokens, loss_mask=mask, rollout_log_probs=log_probs)
    sample.append_response_tokens(tokens=[2], log_probs=[-1.0])
    sample.append_response_tokens(tokens=tokens, trainable=False)
    assert (tokens, mask, log_probs) == ([1, 2, 1, 2], [1, 0, 0], [-1, 0, 0])


@pytest.mark.parametrize(
    ("fields", "new"),
    [
        ({}, {"tokens": [1]}),
        ({}, {"tokens": [1], "log_probs": [0.0, 0.0]}),
        ({}, {"tokens": [1], "log_probs": [0.0], "trainable": False}),
        ({"response_length": 1}, {"tokens": [1], "log_probs": [0.0]}),
        ({"response_length": 1, "rollout_log_probs": []}, {"tokens": [1], "log_probs": [0.0]}),
    ],
)
def test_mismatched_lengths_change_nothing(fields, new):
    sample = Sample(**fields)
    with pytest.raises(ValueError):
        sample.append_response_tokens(**new, text="a")
    assert sample == Sample(**fields)


def test_engine_statistics_add_up_and_every_weight_version_is_recorded():
    sample = Sample()
    counts = {"prompt_tokens": 4, "cached_tokens": 1, "completion_tokens": 6, "spec_verify_ct": 2}
    counts |= {"spec_num_correct_drafts": 4, "spec_num_proposed_drafts": 8}
    sample.update_from_meta_info(None, counts | {"finish_reason": {"type": "length"}, "weight_version": "1"})
    spans = {"finish_reason": {"type": "stop"}, "weight_versions": [{"version": "1"}, {"version": "2"}]}
    sample.append_response_tokens(meta_info=counts | spans, update_terminal_info=False)
    assert (sample.status, sample.weight_versions) == (Sample.Status.TRUNCATED, ["1", "1", "2"])
    assert (sample.spec_info.spec_accept_rate, sample.spec_info.spec_accept_length) == (0.5, 3)
    assert sample.prefix_cache_info.prefix_cache_hit_rate == 0.25


def test_a_dict_round_trip_keeps_extra_attributes():
    sample = Sample(index=3, status=Sample.Status.FAILED)
    sample.turns = 2
    sample.spec_info.spec_verify_ct = 5
    stored = sample.to_dict()
    restored = Sample.from_dict(stored)
    assert (stored["status"], restored, restored.turns) == ("failed", sample, 2)
