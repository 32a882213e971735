from benchmarks import memory_growth


def test_a_real_workers_peak_grows_far_less_than_the_logits(checkpoint):
    short, long = memory_growth.peaks(checkpoint("qwen3_5_text", **memory_growth.MODEL))
    assert 0 < long - short < 0.2 * memory_growth.LOGITS_GIB
