from types import SimpleNamespace

import pynvml
import pytest

from slimecp.config.device import detect_device
from slimecp.planner.card import card_bytes


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def driver(monkeypatch):
    """Two cards. Yields a way to change one answer, and checks that every start of NVML is ended."""
    sessions = []
    answers = {
        "nvmlInit": lambda: sessions.append(None),
        "nvmlShutdown": sessions.pop,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(total=80 << 30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    for name in ("CUDA_VISIBLE_DEVICES", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        monkeypatch.delenv(name, raising=False)
    yield lambda name, answer: monkeypatch.setattr(pynvml, name, answer)
    assert not sessions


def test_cards_are_found_unless_the_user_hid_them(driver, monkeypatch):
    assert (detect_device(), card_bytes()) == ("cuda", 80 << 30)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_device() == "cpu"
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert detect_device() == "cuda"


def test_a_machine_without_a_driver(driver):
    driver("nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (detect_device(), card_bytes()) == ("cpu", None)


def test_a_card_that_does_not_give_its_size(driver):
    driver("nvmlDeviceGetMemoryInfo", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert (detect_device(), card_bytes()) == ("cuda", None)
