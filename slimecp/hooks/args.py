"""The one flat, mutable namespace that plugins get in place of the frozen config."""

import copy
import functools
from argparse import Namespace
from typing import Any

from slimecp.config import Config
from slimecp.config.job import SECTIONS

# slime's code reads these, and no flag of ours sets them.
_WITHOUT_A_FLAG = {"sglang_dp_size": 1, "sglang_model_routers": {}, "rollout_num_engines": None}


def flat_args(config: Config) -> Namespace:
    return complete_args(Namespace(**config.flat()))


def complete_args(args: Any) -> Namespace:
    """Gives `args` the default of each flag that it lacks. A plugin's own test may pass a few attributes, or None.

    Every `slime.*` function calls this as it is entered, so no code below has a default of its own.
    """
    args = Namespace() if args is None else args
    defaults = _defaults()
    if not defaults.keys() <= vars(args).keys():
        vars(args).update(copy.deepcopy({key: value for key, value in defaults.items() if not hasattr(args, key)}))
    return args


@functools.cache
def _defaults() -> dict[str, Any]:
    return Config(**{name: section() for name, section in SECTIONS.items()}).flat() | _WITHOUT_A_FLAG
