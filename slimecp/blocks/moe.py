"""A mixture of experts: a router, experts split over EP, and perhaps a gated shared expert split over TP."""

from collections.abc import Iterator
from dataclasses import dataclass

from slimecp.blocks.mlp import Mlp
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, FeedForward, Keepable, undivided
from slimecp.blocks.table import Entry, HfTensor, Split

# Under expert parallelism, the busiest rank is taken to receive this multiple of an even share of the tokens.
ROUTING_IMBALANCE = 2.0

_SHARED_TENSORS = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj")


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int
    expert_size: int
    shared_expert_size: int  # 0 if there is none
    normalize_top_k: bool


@dataclass(frozen=True)
class Moe(FeedForward):
    unread = "experts_out"  # the shared expert's result is read, by its gate's gradient

    shape: MoeShape

    @property
    def shared(self) -> Mlp | None:
        size = self.shape.shared_expert_size
        return Mlp(self.hidden_size, size, _SHARED_TENSORS) if size else None

    @property
    def token_flops(self) -> int:
        shared = self.shared.token_flops + 2 * self.hidden_size if self.shared else 0
        return 2 * self.hidden_size * self.shape.experts + 3 * self.unread_flops + shared

    @property
    def unread_flops(self) -> int:
        return 2 * self.hidden_size * self.shape.top_k * self.shape.expert_size

    def entries(self, prefix: str) -> list[Entry]:
        shape, hidden = self.shape, self.hidden_size

        def experts(parameter: str, projections: tuple[str, ...], *size: int) -> Entry:
            names = (
                f"{prefix}mlp.experts.{n}.{name}_proj.weight" for n in range(shape.experts) for name in projections
            )
            rows = tuple(HfTensor(name, size).rows() for name in names)
            return Entry(f"mlp.experts.{parameter}", Split.EXPERTS, (rows,))

        router = HfTensor(f"{prefix}mlp.gate.weight", (shape.experts, hidden))
        entries = [
            Entry.stacking("mlp.router.weight", Split.NONE, router),
            experts("gate_up_proj", ("gate", "up"), shape.expert_size, hidden),
            experts("down_proj", ("down",), hidden, shape.expert_size),
        ]
        if self.shared:
            gate = HfTensor(f"{prefix}mlp.shared_expert_gate.weight", (1, hidden))
            entries += self.shared.entries(prefix, "mlp.shared_experts.")
            entries.append(Entry.stacking("mlp.shared_experts.gate_weight", Split.NONE, gate))
        return entries

    def memory(self, share: Share) -> Cost:
        shape, (sent, received) = self.shape, self._rows(share)
        row = share.width * self.hidden_size
        tokens, inner = received * row, received * share.width * shape.expert_size
        # Between ranks, rows are copied to travel and to be sorted.
        trip = 2 * tokens + sent * row if share.ep > 1 else tokens + share.stream
        routing = 4 * share.own_tokens * shape.experts + self._route_bytes(share)
        shared = self.shared.memory(share) if self.shared else Cost(0, 0, 0)
        saved = routing + tokens + 3 * inner
        weight_gradient = row * shape.experts // share.ep * shape.expert_size  # of the last product
        gradients = tokens + max(inner + weight_gradient, 2 * weight_gradient - inner)
        return Cost(
            saved=saved + shared.saved + share.stream * bool(self.shared),
            forward=routing + max(trip, 2 * tokens + 3 * inner, share.stream + shared.forward),
            backward=saved + max(trip, gradients, 2 * share.stream + shared.backward),
        )

    def keepable(self, share: Share) -> list[Keepable]:
        gate_up = 2 * self._rows(share)[1] * share.width * self.shape.expert_size
        keepable = [
            Keepable("routing", self._route_bytes(share), 0, always=True),
            Keepable("experts_in", gate_up, share.flops(2 * self.unread_flops)),
        ]
        if self.shared:
            keepable += self.shared.keepable(share)
            keepable.append(Keepable("mlp_out", share.stream, share.flops(self.shared.unread_flops)))
        return keepable

    def exchanges(self, share: Share) -> list[Exchange]:
        exchanges = self.shared.exchanges(share) if self.shared else []
        if share.ep > 1:
            size = self._rows(share)[0] * share.width * self.hidden_size * (share.ep - 1) // share.ep
            exchanges += [Exchange("ep", size, serves="dispatch"), Exchange("ep", size, serves="experts_out")]
            exchanges += [Exchange("ep", size, backward=True)] * 2
        return exchanges

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        yield from undivided("shared expert's width", self.shape.shared_expert_size, tp)
        if self.shape.experts % ep:
            yield f"--expert-model-parallel-size {ep} does not divide the model's {self.shape.experts} experts"

    def _route_bytes(self, share: Share) -> int:
        sent, received = self._rows(share)
        return 16 * sent + 8 * received * (share.ep > 1)

    def _rows(self, share: Share) -> tuple[int, int]:
        """The copies of tokens that a rank sends to experts, and that the busiest rank's experts get."""
        sent = share.own_tokens * self.shape.top_k
        return sent, int(sent * ROUTING_IMBALANCE) if share.ep > 1 else sent
