"""The questions that every kind of block answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from slimecp.blocks.initial import Initial
from slimecp.blocks.megatron_names import MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.table import Entry, HfTensor


@dataclass(frozen=True)
class Cost:
    """Bytes of activations. Each term of one is a tensor that the code in `models` and `ops` allocates."""

    saved: int  # kept from forward until backward
    forward: int  # the peak of a pass without gradients
    backward: int  # the peak from forward to the end of backward, `saved` included


@dataclass(frozen=True)
class Keepable:
    """A result that forward can hand to its recomputation, under the name that `ops.replay.remembered` is given."""

    name: str
    size: int  # bytes on one rank
    flops: float  # that the rank then does not repeat
    always: bool = False  # so much work for its size that even full recomputation keeps it


@dataclass(frozen=True)
class Exchange:
    group: Literal["tp", "cp", "ep"]
    size: int  # bytes that reach one rank
    cover: float = 0  # FLOPs that the rank does meanwhile
    # In forward, the result that it serves: a recomputation that keeps or never reads that result does not exchange.
    serves: str = ""
    backward: bool = False


@dataclass(frozen=True)
class Serving:
    """How an engine holds its cache. Widths are bytes per value."""

    ranks: int  # that split the heads
    width: int  # of activations
    kv_width: int
    state_width: int


@dataclass(frozen=True)
class CacheBytes:
    """On one of an engine's ranks."""

    token: int  # for each token of a sample, as keys and values are
    request: int  # for a sample of any length, as a recurrent state is


@dataclass(frozen=True)
class Spec(ABC):
    """FLOPs are those of a forward pass of the whole model's block. Backward costs twice as much."""

    module: ClassVar[str]  # its attribute in a layer, with which its parameters' names begin
    unread: ClassVar[str]  # its last result, which no gradient needs: a recomputation that ends with it skips that
    # The host's time to launch a forward pass, at any length. `benchmarks.host_time` measures it for whole layers.
    host_seconds: ClassVar[float] = 0.75e-3
    engine_endings: ClassVar[tuple[tuple[str, str], ...]] = ()  # ends of its tensors' names, and SGLang's for them
    hidden_size: int

    @abstractmethod
    def entries(self, prefix: str) -> list[Entry]:
        """Its rows of the weight table. `prefix` begins the names of its layer's tensors."""

    @abstractmethod
    def megatron_names(self) -> dict[str, MegatronName]:
        """For the parameter of each of its entries, and for `NORM`."""

    @abstractmethod
    def shape_flags(self) -> dict[str, Any]:
        """The values that it gives to Megatron's shape flags, by their names in `config.sections.model`."""

    def initial(self, parameter: str, tensor: HfTensor) -> Initial | None:
        """How an untrained model's tensor is drawn, if not as any other matrix, bias or norm."""
        return None

    @property
    @abstractmethod
    def token_flops(self) -> int: ...

    @property
    @abstractmethod
    def unread_flops(self) -> int:
        """Per token, of the products that give the `unread` result."""

    @property
    def pair_flops(self) -> int:
        """For each pair of a query and a key that it sees."""
        return 0

    @abstractmethod
    def memory(self, share: Share) -> Cost:
        """Without its input and that input's norm."""

    @abstractmethod
    def keepable(self, share: Share) -> list[Keepable]: ...

    @abstractmethod
    def exchanges(self, share: Share) -> list[Exchange]: ...

    @abstractmethod
    def split_problems(self, tp: int, ep: int) -> Iterator[str]: ...


@dataclass(frozen=True)
class Mixer(Spec):
    """A projection in, a core that mixes tokens, and a projection out. Heads are split over TP, and tokens over CP."""

    kind: ClassVar[str]  # as in config.json's `layer_types`
    unread = "mixer_out"

    @property
    @abstractmethod
    def projected_size(self) -> int:
        """The width that the input projection gives."""

    @property
    @abstractmethod
    def mixed_size(self) -> int:
        """The width that the output projection takes."""

    @abstractmethod
    def core_memory(self, share: Share) -> Cost:
        """Its output included."""

    @abstractmethod
    def engine_cache(self, serving: Serving) -> CacheBytes:
        """What an engine keeps of earlier tokens, for one such block."""

    @property
    def token_flops(self) -> int:
        return 2 * self.hidden_size * (self.projected_size + self.mixed_size)

    @property
    def unread_flops(self) -> int:
        return 2 * self.hidden_size * self.mixed_size

    def memory(self, share: Share) -> Cost:
        core, projected = self.core_memory(share), share.columns(self.projected_size // share.tp)
        # The gradients of the projection's parts and those joined; then the input gathered again, and its gradient.
        in_projection = projected + max(projected, share.gathered * (1 + share.sequence_parallel))
        return Cost(
            saved=projected + (share.columns(self.mixed_size // share.tp) if share.drops_cores else core.saved),
            forward=projected + core.forward,
            backward=max(projected + core.backward, in_projection),
        )

    def keepable(self, share: Share) -> list[Keepable]:
        per_column = share.flops(2 * self.hidden_size)
        return [
            Keepable("mixer_in", share.columns(self.projected_size // share.tp), per_column * self.projected_size),
            Keepable("mixer_out", share.stream, per_column * self.mixed_size),
        ]

    def exchanges(self, share: Share) -> list[Exchange]:
        return projection_exchanges(share, "mixer", self.projected_size, self.mixed_size)


@dataclass(frozen=True)
class FeedForward(Spec):
    """It treats each token alone, so an engine keeps nothing for it."""

    module = "mlp"


def projection_exchanges(share: Share, name: str, projected_size: int, mixed_size: int) -> list[Exchange]:
    """Those of a column-parallel projection and the row-parallel one after it; see `models.linear`."""
    if share.tp == 1:
        return []
    size = share.gathered * (share.tp - 1) // share.tp
    first, second = (share.flops(2 * share.hidden_size * width) for width in (projected_size, mixed_size))
    if not share.sequence_parallel:
        return [Exchange("tp", 2 * size, serves=f"{name}_out"), Exchange("tp", 2 * size, first, backward=True)]
    return [
        Exchange("tp", size, first / share.tp, serves=f"{name}_in"),
        Exchange("tp", size, second / share.tp, serves=f"{name}_out"),
        Exchange("tp", size, second / share.tp, backward=True),
        *[Exchange("tp", size, first, backward=True)] * 2,  # the input once more, and its gradient
    ]


def undivided(what: str, count: int, tp: int) -> Iterator[str]:
    if count % tp:
        yield f"--tensor-model-parallel-size {tp} does not divide the model's {what} ({count})"
