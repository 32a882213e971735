"""Which experts the trainer uses."""

from dataclasses import dataclass

from slimecp.config.flags import flag


@dataclass(frozen=True)
class RoutingConfig:
    """Routing replay"""

    use_routing_replay: bool = flag(False, "Train with the experts that the old policy's pass chose.")
    use_rollout_routing_replay: bool = flag(False, "Train with the experts that the engine chose. Implies the above.")
