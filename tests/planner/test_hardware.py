import pytest

from slimecp.config.job import FLAGS
from slimecp.planner import hardware
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import make_plan


@pytest.mark.parametrize(
    ("device_name", "listed"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA H100 NVL", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GB200", None),
    ],
)
def test_a_card_is_recognized_by_its_whole_name(device_name, listed):
    assert hardware.recognized(device_name) is hardware.GPUS.get(listed)


def test_flags_outrank_the_local_card(config_for, monkeypatch):
    assert set(FLAGS["gpu_type"].choices) == set(hardware.GPUS)
    monkeypatch.setattr(hardware, "card_name", lambda: "NVIDIA B200")
    assert hardware.gpu_of(config_for("4B")).name == "B200"
    config = config_for("4B", "--gpu-type H200 --gpu-network-gbps 100 --rollout-max-context-len 1024")
    assert (hardware.gpu_of(config).name, hardware.gpu_of(config).network) == ("H200", 12.5e9)
    assert make_plan(config).capacity == 140 * GIB
