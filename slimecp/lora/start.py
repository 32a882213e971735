"""What a checkpoint of adapters records of them and of their base, and the checks before a job goes on from one."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slimecp.blocks.lora import Lora, plan_adapters
from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.lora.factors import base_fingerprint
from slimecp.lora.peft_folder import PeftFolder
from slimecp.weights.start import Format, StartPoint, WeightSource

logger = logging.getLogger(__name__)


def adapter_record(config: Config, base: WeightSource) -> dict[str, Any]:
    """For `Manifest.adapters`. Checkpoints of manifest version 2 have no `base_name`."""
    lora, options = config.lora.settings, config.checkpoint
    assert lora is not None
    return {
        "settings": asdict(lora),
        "base": str(base.folder),
        "base_name": (base.format is Format.HUGGING_FACE and options.ref_load) or options.hf_checkpoint,
        "base_fingerprint": base_fingerprint(base, config.architecture),
    } | ({"with_tower": True} if config.architecture.tower else {})


def check_adapters(config: Config, start: StartPoint) -> None:
    """Stored adapters must be the ones that the flags describe, and made for this base."""
    lora, shape = config.lora.settings, config.architecture
    assert lora is not None and start.base is not None
    adapters = plan_adapters(shape, lora)
    if start.resumed and (record := start.resumed.adapters):
        folder, stored = start.actor.folder, Lora(**record["settings"])
        check_base(folder, record["base_fingerprint"], start.base, base_fingerprint(start.base, shape), record["base"])
        if bool(record.get("with_tower")) != bool(shape.tower):
            had = "with" if record.get("with_tower") else "without"
            raise UsageError(
                f"the adapters in {folder} were trained {had} images (--multimodal-keys), and resume only so. To start "
                "from them, give their export as --lora-adapter-path"
            )
        same_modules = [each.modules for each in plan_adapters(shape, stored)] == [each.modules for each in adapters]
        if not same_modules or (stored.rank, stored.alpha, stored.fused) != (lora.rank, lora.alpha, lora.fused):
            raise UsageError(f"the adapters in {folder} are not those of these flags. They need {_flags(stored)}")
    is_reference = config.algorithm.needs_reference and not (start.resumed and start.resumed.has_reference)
    if (path := config.lora.lora_adapter_path) and (is_reference or not start.resumed):
        peft = PeftFolder(Path(path), lora, adapters)
        if peft.unused:
            logger.warning(
                "--lora-adapter-path: %d factors, such as %s, adapt parts of the model that this job does not run. "
                "Its checkpoints and exports leave them out",
                *(len(peft.unused), peft.unused[0]),
            )
        check_base(peft.folder, peft.fingerprint, start.base, base_fingerprint(start.base, shape))


def check_base(folder: Path, recorded: str | None, base: WeightSource, found: str, original: str | None = None) -> None:
    """An adapter that PEFT wrote records nothing, and only its shapes can be checked."""
    if recorded not in (None, found):
        was = f" ({original}, as it was then)" if original else ""
        raise UsageError(
            f"the adapters in {folder} were trained on another base model{was}: the weights in {base.folder} differ "
            "from it. The base is --ref-load if that is given, and else --hf-checkpoint"
        )


def _flags(lora: Lora) -> str:
    flags = f"--lora-rank {lora.rank} --lora-alpha {lora.alpha:g} --target-modules {','.join(lora.targets)}"
    flags += f" --exclude-modules {','.join(lora.excluded)}" * bool(lora.excluded)
    return flags + f" --lora-type {'lora' if lora.fused else 'canonical_lora'}"
