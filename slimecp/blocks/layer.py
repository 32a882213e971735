"""A decoder layer: a mixer and a feed-forward block, each behind a norm and beside a residual."""

from dataclasses import dataclass

from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, FeedForward, Keepable, Mixer
from slimecp.blocks.table import Entry


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward

    @property
    def token_flops(self) -> int:
        return self.mixer.token_flops + self.feed_forward.token_flops

    @property
    def pair_flops(self) -> int:
        return self.mixer.pair_flops + self.feed_forward.pair_flops

    def entries(self, prefix: str) -> list[Entry]:
        """Those of its two blocks."""
        return self.mixer.entries(prefix) + self.feed_forward.entries(prefix)

    def memory(self, share: Share) -> Cost:
        """The layer's input is included; the gradient of its output is not."""
        mixer, feed_forward, stream = self.mixer.memory(share), self.feed_forward.memory(share), share.stream
        before = 4 * stream + mixer.saved  # each half keeps its input and that input's norm
        return Cost(
            saved=before + feed_forward.saved,
            forward=2 * stream + max(mixer.forward, stream + feed_forward.forward),
            backward=max(before + feed_forward.backward, 3 * stream + mixer.backward),
        )

    def keepable(self, share: Share) -> list[Keepable]:
        return self.mixer.keepable(share) + self.feed_forward.keepable(share)

    def exchanges(self, share: Share) -> list[Exchange]:
        return self.mixer.exchanges(share) + self.feed_forward.exchanges(share)
