from hypothesis import given, settings
from hypothesis import strategies as st

from slimecp.blocks import Attention, GatedDeltaNet, GdnShape, Layer, Mlp, Moe, MoeShape, Share, SoftmaxRouter
from slimecp.blocks.recomputation import StageShare, plain_runs

ATTENTION, GDN = Attention(512, 8, 2, 64, gated=True), GatedDeltaNet(512, GdnShape(4, 8, 64, 64, 4))
MLP, MOE = Mlp(512, 2048), Moe(512, MoeShape(16, 2, 128, 128), SoftmaxRouter(True))
SHARE = Share(2, 2, 2, 512, 2, tokens=4096, own_tokens=2048, blocks=2, visible_keys=8192, pairs=8192 * 8193 // 2)
LAYERS = st.lists(st.builds(Layer, st.sampled_from([ATTENTION, GDN]), st.sampled_from([MLP, MOE])), min_size=1)


@settings(derandomize=True, deadline=None, database=None)
@given(LAYERS, st.floats(0, 1.2), st.sampled_from([("uniform", 1), ("uniform", 3), ("block", 2)]), st.booleans())
def test_what_is_kept_fits_and_never_adds_work(layers, part, flags, freely):
    stage, plain = StageShare(layers, SHARE), plain_runs(len(layers), *flags)
    may_save = int(part * stage.saved_bytes(plain_runs(len(layers), None, None)))
    runs = stage.keeping(plain, may_save, freely)
    assert sum(len(run.kept) for run in runs) == len(layers)
    assert stage.saved_bytes(runs) <= max(may_save, stage.saved_bytes(plain))
    assert 0 <= stage.repeated_flops(runs) <= stage.repeated_flops(plain)
    if freely and part >= 1:
        assert not any(run.recomputed for run in runs)
    if not freely:
        assert [run.recomputed for run in runs] == [run.recomputed for run in plain]
        assert {name for run in runs for names in run.kept for name in names} <= {"attention", "halo", "routing"}


def test_the_most_work_per_byte_is_kept_first_and_later_layers_before_earlier():
    stage, plain = StageShare([Layer(ATTENTION, MLP)] * 2, SHARE), plain_runs(2, "uniform", 1)
    sizes = {item.name: item.size for item in stage.layers[0].keepable(SHARE)}

    def kept(room):
        return [set(run.kept[0]) for run in stage.keeping(plain, stage.saved_bytes(plain) + room, freely=True)]

    assert kept(sizes["attention"] - 1)[1] <= {"mixer_out"}
    assert kept(sizes["attention"]) == [set(), {"attention"}]
    assert kept(2 * sizes["attention"] + sizes["mixer_in"]) == [{"attention"}, {"attention", "mixer_in"}]


def test_a_replay_repeats_no_exchange_for_what_it_kept_or_never_reads():
    stage, plain = StageShare([Layer(ATTENTION, MLP)], SHARE), plain_runs(1, "uniform", 1)
    assert [each.serves for each in stage.repeated_exchanges(plain)] == ["mixer_in", "mixer_out", "attention", "mlp_in"]
    assert stage.forgone(plain) == 1
    full = stage.keeping(plain, 1 << 40, freely=False)
    assert [each.serves for each in stage.repeated_exchanges(full)] == ["mixer_in", "mixer_out", "mlp_in"]
    assert stage.forgone(full) == 0
