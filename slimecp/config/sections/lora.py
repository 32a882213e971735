"""Low-rank adapters, under Miles's flags."""

from dataclasses import dataclass
from typing import Literal

from slimecp.blocks.lora import Lora
from slimecp.config.flags import flag


@dataclass(frozen=True)
class LoraConfig:
    """LoRA"""

    lora_rank: int = flag(0, "Train adapters of this rank on a frozen model; 0 trains the model itself.", at_least=0)
    lora_alpha: float = flag(16.0, "An adapter's update is scaled by alpha / rank.", above=0, needs="lora_rank")
    target_modules: tuple[str, ...] | None = flag(
        None,
        "Projections to adapt, with commas or spaces between: `all-linear`, names such as `q_proj` or `linear_qkv`, "
        "or paths with `*`.",
        needs="lora_rank",
    )
    exclude_modules: tuple[str, ...] | None = flag(None, "Projections to leave out, named alike.", needs="lora_rank")
    lora_type: Literal["canonical_lora", "lora"] = flag(
        "canonical_lora",
        "`canonical_lora` gives each module its own A, as PEFT does. With `lora`, a fused matrix such as q, k and v "
        "is adapted as a whole, with one A.",
        needs="lora_rank",
    )
    lora_adapter_path: str | None = flag(
        None, "Start from this PEFT adapter, unless --load resumes.", path=True, needs="lora_rank"
    )
    lora_dropout: float = flag(
        0.0,
        "training would score another policy than the one that generated, and recomputation would not repeat it",
        accepted=(0.0,),
    )
    experts_shared_outer_loras: bool = flag(
        False, "every expert has its own two factors, which is what PEFT can load", accepted=(False,)
    )
    lora_base_cpu_backup: bool = flag(False, "engines get merged weights", no_effect=True)

    @property
    def settings(self) -> Lora | None:
        if not self.lora_rank:
            return None
        names = (_split(self.target_modules), _split(self.exclude_modules))
        return Lora(self.lora_rank, self.lora_alpha, *names, fused=self.lora_type == "lora")


def _split(words: tuple[str, ...] | None) -> tuple[str, ...]:
    return tuple(" ".join(words or ()).replace(",", " ").split())
