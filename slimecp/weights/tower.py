"""Where a job's vision tower comes from. Weights that were trained or converted for text alone have none."""

from collections.abc import Sequence
from pathlib import Path

from slimecp.blocks import Architecture
from slimecp.blocks.table import Entry, Part
from slimecp.blocks.tower import PREFIX
from slimecp.weights.checkpoint_folder import WEIGHTS
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.hf_folder import read_headers
from slimecp.weights.start import Format, WeightSource


def holds_tower(source: WeightSource) -> bool:
    keys = read_headers(source.folder) if source.format is Format.HUGGING_FACE else read_metadata(source.folder)
    return any(key.removeprefix(WEIGHTS).startswith(f"{PREFIX}patch_embed.") for key in keys)


def by_source(
    source: WeightSource, shape: Architecture, table: Sequence[Entry], origin: Path
) -> list[tuple[WeightSource, Sequence[Entry]]]:
    """The table's entries with where to read them. A tower that `source` lacks is that of `origin`, --hf-checkpoint."""
    if shape.tower is None or holds_tower(source):
        return [(source, table)]
    text, tower = ([entry for entry in table if (entry.part is Part.TOWER) == wanted] for wanted in (False, True))
    return [(source, text), (WeightSource(Format.HUGGING_FACE, origin), tower)]
