"""How busy an engine is, from the snapshots that its schedulers leave in shared memory.

SGLang's HTTP server answers /v1/loads from those alone. So asking waits for no forward pass, queues behind no weight
update, and is not taken for the sign of life that /health_generate waits for.
"""

from dataclasses import dataclass
from statistics import fmean

from slimecp.engine.client import Endpoint
from slimecp.errors import JobError

_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Load:
    running: int
    queued: int
    cache_use: float  # the share of the key-value cache that running requests hold
    decoded: float  # tokens since the engine started. SGLang leaves out the decode step that follows a prefill


def read_load(engine: Endpoint) -> Load | None:
    """None if it does not say. Whether an engine is down is for its probe to find."""
    try:
        ranks = engine.within(_PATIENCE_SECONDS).call("GET", "/v1/loads?include=core")["loads"]
        return Load(
            running=sum(rank["num_running_reqs"] for rank in ranks),
            queued=sum(rank["num_waiting_reqs"] for rank in ranks),
            cache_use=fmean(rank["token_usage"] for rank in ranks),
            decoded=sum(rank["decode_moments"][-1] for rank in ranks if rank["decode_moments"]),
        )
    except (JobError, LookupError, TypeError, ValueError):  # someone else's engine may be of another release
        return None
