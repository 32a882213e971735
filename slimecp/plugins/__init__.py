"""Runs the user's code as slime would: flat `args`, hooks at dotted paths, and the `slime.*` imports."""

from slimecp.plugins.args import flat_args
from slimecp.plugins.hooks import Hook, load_hook
from slimecp.plugins.rollouts import RolloutResult, Rollouts

__all__ = ["Hook", "RolloutResult", "Rollouts", "flat_args", "load_hook"]
