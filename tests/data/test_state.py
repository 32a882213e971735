"""What plugins keep on the data source comes back as it was, or is refused when it is saved."""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

from slimecp.data.prompt_stream import Position
from slimecp.data.state import DataState, read_state
from slimecp.errors import UsageError
from slimecp.sample import Sample

CIRCLE = []
CIRCLE.append(CIRCLE)


def round_trip(folder, metadata, buffer=()):
    (folder / "state").write_bytes(DataState(Position(), 0, metadata, list(buffer)).encode())
    return read_state(folder / "state")


@pytest.mark.parametrize(
    "value",
    [
        {("algebra", (3, None)): 0.5, frozenset([1]): {2}, 4: b"\0", None: "\ud800"},
        deque([(1, 2)], maxlen=3),
        defaultdict(list, a=[Counter("abb"), OrderedDict(z=1)]),
        np.random.default_rng(1).bit_generator.state,
        [-(2**70), Path("a/b"), np.float64(0.5), np.int32(3), np.bool_(True)],
        np.arange(6, dtype=np.int16).reshape(2, 3),
        torch.arange(6).bfloat16().view(2, 3).T,
        [[Sample(prompt="hard", tokens=[1], status=Sample.Status.ABORTED, metadata={(1, 2): {3}})]],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_with_its_types(tmp_path, value):
    assert repr(round_trip(tmp_path, {"kept": value}).metadata["kept"]) == repr(value)


@pytest.mark.parametrize(
    "value",
    [object(), {object(): 1}, (1, [len]), defaultdict(lambda: 0.5), namedtuple("Level", "n")(1), CIRCLE],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_not_is_named(tmp_path, value):
    with pytest.raises(UsageError, match=r"metadata\['odd'\] cannot be saved"):
        round_trip(tmp_path, {"plain": 1, "odd": value})


def test_a_sample_in_flight_may_hold_anything(tmp_path):
    held = {"client": ValueError("open"), "level": namedtuple("Level", "n")(1), "tally": defaultdict(lambda: 1, a=2)}
    ((sample,),) = round_trip(tmp_path, {}, [[Sample(metadata=held)]]).buffer
    assert sample.metadata == {"client": "open", "level": [1], "tally": {"a": 2}}


def test_tuple_keys_that_version_1_wrote_are_read(tmp_path):
    stored = {"format_version": 1, "position": {}, "prompt_count": 0, "metadata": {("a", (1,)): 2}, "buffer": []}
    (tmp_path / "state").write_bytes(msgpack.packb(stored))
    assert read_state(tmp_path / "state").metadata == {("a", (1,)): 2}
