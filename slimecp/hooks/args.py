"""The one flat, mutable namespace that plugins get in place of the frozen config."""

from argparse import Namespace

from slimecp.config import Config


def flat_args(config: Config) -> Namespace:
    return Namespace(**config.flat())
