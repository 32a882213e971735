"""A mixture of experts: a router, experts split over EP, and perhaps a shared expert split over TP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from slimecp.blocks.initial import Constant, Initial
from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.mlp import NORM_KEYS, Mlp, activation_flags
from slimecp.blocks.router import Router
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, FeedForward, Keepable, undivided
from slimecp.blocks.table import Entry, HfTensor, Split

# Under expert parallelism, the busiest rank is taken to receive this multiple of an even share of the tokens.
ROUTING_IMBALANCE = 2.0


@dataclass(frozen=True)
class MoeNames:
    """On disk."""

    module: str = "mlp"  # in its layer. The others lie in it
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # of a routed expert
    shared: str = "shared_expert"


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int
    expert_size: int
    shared_expert_size: int  # 0 if there is none


@dataclass(frozen=True)
class Moe(FeedForward):
    host_seconds = 2.5e-3

    shape: MoeShape
    router: Router
    gates_shared: bool = True  # the shared expert's output is scaled by a sigmoid of the token
    names: MoeNames = MoeNames()
    activation: str = "silu"  # of all its experts. With "relu2" they have no gate, and two projections
    latent_size: int | None = None  # tokens are narrowed to this for the routed experts, whose sum is widened again

    @property
    def unread(self) -> str:  # type: ignore[override]
        """A shared expert's result is read, by its gate's gradient, and so is a sum that is still to be widened."""
        return "latent_out" if self.latent_size else "experts_out"

    @property
    def routed_size(self) -> int:
        """The width of the rows that go to the experts."""
        return self.latent_size or self.hidden_size

    @property
    def projected_size(self) -> int:
        """The width that an expert's first product gives."""
        return (len(self.names.projections) - 1) * self.shape.expert_size

    @property
    def shared(self) -> Mlp | None:
        size = self.shape.shared_expert_size
        kinds = ("gate", "up", "down")[-len(self.names.projections) :]
        tensors = tuple(f"{self.names.module}.{self.names.shared}.{kind}_proj" for kind in kinds)
        return Mlp(self.hidden_size, size, tensors, self.activation) if size else None

    @property
    def token_flops(self) -> int:
        shared = self.shared.token_flops + 2 * self.hidden_size * self.gates_shared if self.shared else 0
        around = 2 * self.hidden_size * (self.shape.experts + 2 * (self.latent_size or 0))
        return around + self._expert_flops(self.projected_size + self.shape.expert_size) + shared

    @property
    def unread_flops(self) -> int:
        return 0 if self.latent_size else self._expert_flops(self.shape.expert_size)

    def entries(self, prefix: str) -> list[Entry]:
        shape, hidden, module = self.shape, self.hidden_size, f"{prefix}{self.names.module}."

        def experts(parameter: str, projections: tuple[str, ...], *size: int) -> Entry:
            names = (f"{module}experts.{n}.{name}.weight" for n in range(shape.experts) for name in projections)
            rows = tuple(HfTensor(name, size).rows() for name in names)
            return Entry(f"mlp.experts.{parameter}", Split.EXPERTS, (rows,))

        entries = [
            *self.router.entries(module, shape.experts, hidden),
            experts("gate_up_proj", self.names.projections[:-1], shape.expert_size, self.routed_size),
            experts("down_proj", self.names.projections[-1:], self.routed_size, shape.expert_size),
        ]
        if latent := self.latent_size:
            for name, size in (
                ("fc1_latent_proj.weight", (latent, hidden)),
                ("fc2_latent_proj.weight", (hidden, latent)),
            ):
                whole = Entry.stacking(f"mlp.{name}", Split.NONE, HfTensor(module + name, size))
                entries.append(replace(whole, adaptable=True))
        if self.shared:
            entries += self.shared.entries(prefix, "mlp.shared_experts.")
        if self.shared and self.gates_shared:
            gate = HfTensor(f"{module}shared_expert_gate.weight", (1, hidden))
            entries.append(Entry.stacking("mlp.shared_experts.gate_weight", Split.NONE, gate))
        return entries

    def megatron_names(self) -> dict[str, MegatronName]:
        def experts(name: str) -> MegatronName:
            return MegatronName(f"mlp.experts.{name}", (f"mlp.experts.experts.{name}",), experts=self.shape.experts)

        return {entry.parameter: MegatronName(entry.parameter) for entry in self.entries("")} | {
            NORM: MegatronName("pre_mlp_layernorm.weight", NORM_KEYS),
            "mlp.experts.gate_up_proj": experts("linear_fc1.weight"),
            "mlp.experts.down_proj": experts("linear_fc2.weight"),
        }

    def shape_flags(self) -> dict[str, Any]:
        return (
            self.router.shape_flags()
            | activation_flags(self.activation)
            | {
                "moe_latent_size": self.latent_size,
                "num_experts": self.shape.experts,
                "moe_router_topk": self.shape.top_k,
                "moe_ffn_hidden_size": self.shape.expert_size,
                "moe_shared_expert_intermediate_size": self.shape.shared_expert_size or None,
                "moe_shared_expert_gate": bool(self.shared) and self.gates_shared,
            }
        )

    def initial(self, parameter: str, tensor: HfTensor) -> Initial | None:
        return Constant(0.0) if len(tensor.shape) == 1 else None  # a router's bias

    def memory(self, share: Share) -> Cost:
        shape, (sent, received) = self.shape, self._rows(share)
        row, narrow = share.width * self.routed_size, share.width * share.own_tokens * (self.latent_size or 0)
        tokens, inner = received * row, received * share.width * shape.expert_size
        hidden_layer = inner + received * share.width * self.projected_size  # before the activation, and after
        # Between ranks, rows are copied to travel and to be sorted.
        trip = 2 * tokens + sent * row if share.ep > 1 else tokens + share.stream
        routing = 4 * share.own_tokens * shape.experts + self._route_bytes(share)
        shared = self.shared.memory(share) if self.shared else Cost(0, 0, 0)
        saved = routing + tokens + hidden_layer + narrow
        weight_gradient = row * shape.experts // share.ep * shape.expert_size  # of the last product
        gradients = tokens + max(
            inner + weight_gradient, self.projected_size // shape.expert_size * weight_gradient - inner
        )
        return Cost(
            saved=saved + shared.saved + share.stream * bool(self.shared and self.gates_shared),
            forward=routing + max(trip, 2 * tokens + hidden_layer, share.stream + shared.forward),
            backward=saved + max(trip, gradients, 2 * share.stream + shared.backward),
        )

    def keepable(self, share: Share) -> list[Keepable]:
        projected = self._rows(share)[1] * share.width * self.projected_size
        keepable = [
            Keepable("routing", self._route_bytes(share), 0, always=True),
            Keepable("experts_in", projected, share.flops(self._expert_flops(self.projected_size))),
        ]
        if self.shared:
            keepable += self.shared.keepable(share)
            keepable.append(Keepable("mlp_out", share.stream, share.flops(self.shared.unread_flops)))
        return keepable

    def exchanges(self, share: Share) -> list[Exchange]:
        exchanges = self.shared.exchanges(share) if self.shared else []
        if share.ep > 1:
            size = self._rows(share)[0] * share.width * self.routed_size * (share.ep - 1) // share.ep
            exchanges += [Exchange("ep", size, serves="dispatch"), Exchange("ep", size, serves="experts_out")]
            exchanges += [Exchange("ep", size, backward=True)] * 2
        return exchanges

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        yield from undivided("shared expert's width", self.shape.shared_expert_size, tp)
        if self.shape.experts % ep:
            yield f"--expert-model-parallel-size {ep} does not divide the model's {self.shape.experts} experts"

    def _expert_flops(self, width: int) -> int:
        """Per token, of its experts' products with so many rows or columns."""
        return 2 * self.routed_size * self.shape.top_k * width

    def _route_bytes(self, share: Share) -> int:
        sent, received = self._rows(share)
        return 16 * sent + 8 * received * (share.ep > 1)

    def _rows(self, share: Share) -> tuple[int, int]:
        """The copies of tokens that a rank sends to experts, and that the busiest rank's experts get."""
        sent = share.own_tokens * self.shape.top_k
        return sent, int(sent * ROUTING_IMBALANCE) if share.ep > 1 else sent
