"""What one rank holds of a micro-batch, in plain sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    tp: int
    cp: int
    ep: int
    hidden_size: int
    width: int  # bytes per weight and per activation
    tokens: int  # this CP rank's, padding included
    own_tokens: int  # those that it holds between layers: fewer under sequence parallelism
    blocks: int  # runs of consecutive tokens that its tokens form
    visible_keys: int  # the most that one block's queries can see
    pairs: int  # of a query and a key that it sees, in the whole micro-batch
    drops_cores: bool = False  # selective recomputation: a mixer keeps nothing between its projections

    @property
    def sequence_parallel(self) -> bool:
        return self.own_tokens < self.tokens

    @property
    def gathered(self) -> int:
        """Bytes of the hidden states of all the rank's tokens."""
        return self.columns(self.hidden_size)

    @property
    def stream(self) -> int:
        """Bytes of the hidden states that it holds between layers."""
        return self.width * self.own_tokens * self.hidden_size

    def columns(self, count: int) -> int:
        """Bytes of an activation with that many values per token."""
        return self.width * self.tokens * count

    def flops(self, per_token: float, per_pair: float = 0) -> float:
        """This rank's part of work that the model does for each token and each pair."""
        return (per_token * self.tokens + per_pair * self.pairs / self.cp) / self.tp
