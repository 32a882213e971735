"""A job's settings: slime's flags as frozen dataclasses. Imports without torch."""

from slimecp.blocks import Architecture
from slimecp.config.job import Config
from slimecp.config.parse import parse_config
from slimecp.config.sections.generation import EvalDataset

__all__ = ["Architecture", "Config", "EvalDataset", "parse_config"]
