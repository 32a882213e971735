"""What one rank holds of a micro-batch and of the model."""

import math

from slimecp.config import Config
from slimecp.memory.pieces import head_tile, token_multiple
from slimecp.memory.workload import Workload
from slimecp.models.tables import padded_vocab_size

# Under expert parallelism, the busiest rank is taken to receive this multiple of an even share of the tokens.
ROUTING_IMBALANCE = 2.0


class RankShape:
    def __init__(self, config: Config, work: Workload) -> None:
        parallel = config.parallel
        self.config, self.model = config, config.architecture
        self.tp, self.cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
        self.ep = parallel.expert_model_parallel_size
        self.width = 2 if config.model.bf16 else 4  # bytes per weight and per activation
        self.blocks = 2 if self.cp > 1 else 1
        unit = math.lcm(token_multiple(config), self.blocks)
        self.tokens = unit * -(-work.micro_batch_tokens // (unit * self.cp))
        self.own_tokens = self.tokens // self.tp if parallel.sequence_parallel else self.tokens  # between layers
        # The keys that a block's queries can see: its own, and the earlier ones of its first sample.
        self.visible_keys = min(self.tokens * self.cp, self.tokens // self.blocks + work.context_len)
        self.vocabulary = padded_vocab_size(self.model, self.tp) // self.tp
        self.head_tile = head_tile(config)
        self.gathered = self.columns(self.model.hidden_size)  # bytes of the hidden states of all the rank's tokens
        self.stream = self.width * self.own_tokens * self.model.hidden_size  # and of those it keeps between layers

    def columns(self, count: int) -> int:
        """Bytes of an activation with that many values per token."""
        return self.width * self.tokens * count

    def weights(self, rows: int) -> int:
        """Bytes of a projection's weight, or of its gradient before that is added to the float32 buffer."""
        return self.width * rows * self.model.hidden_size
