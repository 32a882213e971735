"""Kimi delta attention (KDA): Gated DeltaNet with a decay for each key channel, and gates of low rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from slimecp.blocks.gated_delta_net import GatedDeltaNet
from slimecp.blocks.initial import Constant, Initial, Uniform
from slimecp.blocks.megatron_names import MegatronName, wrapped_names
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, Keepable, undivided
from slimecp.blocks.table import Entry, HfTensor, Split, same_name, whole_projection

_GATES = ("f", "g")  # of the decay and of the output. Each passes through one head's width


@dataclass(frozen=True)
class KimiDeltaAttention(GatedDeltaNet):
    """Its shape has one count of heads and one size. Its state, summaries and halos are GDN's."""

    module = "self_attn"
    host_seconds = 1.2e-3

    @property
    def projected_size(self) -> int:
        return 3 * self.mixed_size + self.shape.value_heads  # q, k, v and b

    @property
    def token_flops(self) -> int:
        return super().token_flops + 2 * self._narrow_size * (self.hidden_size + self.mixed_size)

    def entries(self, prefix: str) -> list[Entry]:
        heads, dim, width = self.shape.value_heads, self.shape.key_dim, self.mixed_size

        def tensor(name: str, *shape: int) -> HfTensor:
            return HfTensor(f"{prefix}self_attn.{name}.weight", shape)

        inputs = (tensor(f"{name}_proj", heads if name == "b" else width, self.hidden_size) for name in "qkvb")
        convolutions = (tensor(f"{name}_conv1d", width, 1, self.shape.conv_width) for name in "qkv")
        return [
            Entry.stacking("self_attn.in_proj.weight", Split.ROWS, *inputs),
            Entry.stacking("self_attn.conv_weight", Split.ROWS, *convolutions),
            *(whole_projection(prefix, f"self_attn.{gate}_a_proj.weight", dim, self.hidden_size) for gate in _GATES),
            *(same_name(prefix, f"self_attn.{gate}_b_proj.weight", Split.ROWS, width, dim) for gate in _GATES),
            same_name(prefix, "self_attn.A_log", Split.ROWS, 1, 1, heads, 1, float32=True),
            same_name(prefix, "self_attn.dt_bias", Split.ROWS, width, float32=True),
            Entry.stacking("self_attn.norm_weight", Split.NONE, tensor("o_norm", dim)),
            same_name(prefix, "self_attn.o_proj.weight", Split.COLUMNS, self.hidden_size, width),
        ]

    def megatron_names(self) -> dict[str, MegatronName]:
        """As GDN's."""
        return wrapped_names(self.entries("")) | {
            f"self_attn.{ours}.weight": MegatronName(f"self_attention.{theirs}.weight", wrapped=True)
            for ours, theirs in (("in_proj", "in_proj"), ("o_proj", "out_proj"))
        }

    def initial(self, parameter: str, tensor: HfTensor) -> Initial | None:
        own: dict[str, Initial] = {
            "self_attn.A_log": Uniform(0.0, math.log(16)),
            "self_attn.dt_bias": Uniform(math.log(1e-3), math.log(0.1)),
            "self_attn.conv_weight": Uniform(-(self.shape.conv_width**-0.5), self.shape.conv_width**-0.5),
            "self_attn.norm_weight": Constant(1.0),
        }
        return own.get(parameter)

    def core_memory(self, share: Share) -> Cost:
        """GDN's, with the two gates' inputs, and three decayed copies of q and k while it scans."""
        core, values = super().core_memory(share), share.columns(self.mixed_size // share.tp)
        gates = 0 if share.drops_cores else 2 * values  # `memory` counts those that outlive a dropped core
        return Cost(core.saved + gates, core.forward + 5 * values, core.backward + 5 * values)

    def memory(self, share: Share) -> Cost:
        cost, narrow = super().memory(share), share.width * share.own_tokens * self._narrow_size
        gates = 2 * share.columns(self.mixed_size // share.tp) * share.drops_cores
        return Cost(cost.saved + narrow + gates, cost.forward, cost.backward + narrow + gates)

    def keepable(self, share: Share) -> list[Keepable]:
        narrow = share.width * share.own_tokens * self._narrow_size
        latents = Keepable("latents", narrow, share.flops(2 * self.hidden_size * self._narrow_size))
        return [*super().keepable(share), latents]

    def exchanges(self, share: Share) -> list[Exchange]:
        """Nothing hides the summaries in forward. Over TP, the gates' narrow values travel too."""
        exchanges = [replace(each, cover=0) if each.serves == "scan" else each for each in super().exchanges(share)]
        if narrow := share.columns(self._narrow_size) * (share.tp - 1) // share.tp:
            exchanges += [Exchange("tp", narrow)] * share.sequence_parallel
            exchanges.append(Exchange("tp", 2 * narrow, backward=True))
        return exchanges

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("KDA heads", self.shape.value_heads, tp)

    @property
    def _narrow_size(self) -> int:
        return len(_GATES) * self.shape.key_dim
