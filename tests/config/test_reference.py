from dataclasses import fields
from pathlib import Path

from slimecp.config.job import FLAGS, SECTIONS
from slimecp.config.reference import flag_reference


def test_the_flag_page_is_current():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert page == flag_reference(), "run: python -m slimecp.config.reference > docs/flags.md"


def test_no_two_sections_share_a_flag():
    declared = [item.name for section in SECTIONS.values() for item in fields(section) if item.metadata]
    assert sorted(declared) == sorted(FLAGS)
