"""What one rank holds of a micro-batch and of the model."""

import math

from slimecp.blocks import Share
from slimecp.blocks.model_table import padded_vocab_size
from slimecp.config import Config
from slimecp.planner.pieces import head_tile, token_multiple
from slimecp.planner.workload import Workload


class RankShape:
    def __init__(self, config: Config, work: Workload) -> None:
        parallel = config.parallel
        self.config, self.model = config, config.architecture
        self.tp, self.cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
        self.ep = parallel.expert_model_parallel_size
        self.width = 2 if config.model.bf16 else 4  # bytes per weight and per activation
        self.context_len = work.context_len
        self.blocks = 2 if self.cp > 1 else 1
        unit = math.lcm(token_multiple(config), self.blocks)
        self.tokens = unit * -(-work.micro_batch_tokens // (unit * self.cp))
        self.own_tokens = self.tokens // self.tp if parallel.sequence_parallel else self.tokens  # between layers
        # The keys that a block's queries can see: its own, and the earlier ones of its first sample.
        self.visible_keys = min(self.tokens * self.cp, self.tokens // self.blocks + work.context_len)
        self.vocabulary = padded_vocab_size(self.model, self.tp) // self.tp
        self.head_tile = head_tile(config)
        self.share = Share(
            *(self.tp, self.cp, self.ep, self.model.hidden_size, self.width),
            *(self.tokens, self.own_tokens, self.blocks, self.visible_keys, work.pairs),
            drops_cores=parallel.recompute_granularity == "selective",
        )
        self.gathered, self.stream = self.share.gathered, self.share.stream

    def columns(self, count: int) -> int:
        return self.share.columns(count)

    def weights(self, rows: int) -> int:
        """Bytes of a projection's weight, or of its gradient before that is added to the float32 buffer."""
        return self.width * rows * self.model.hidden_size
