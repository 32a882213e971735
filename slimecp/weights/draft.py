"""Where a job's draft head comes from. It need not come with the policy, whose checkpoint may have none."""

from pathlib import Path

from slimecp.blocks.table import Part
from slimecp.config import Architecture
from slimecp.weights.checkpoint_folder import WEIGHTS
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.hf_folder import read_headers
from slimecp.weights.start import Format, StartPoint, WeightSource


def holds_draft(source: WeightSource, shape: Architecture) -> bool:
    """One that can be read. slime's checkpoints keep theirs in another form."""
    if source.format is Format.SLIME:
        return False
    keys = read_headers(source.folder) if source.format is Format.HUGGING_FACE else read_metadata(source.folder)
    return any(shape.addition_of(key.removeprefix(WEIGHTS)) is Part.DRAFT for key in keys)


def draft_source(start: StartPoint, shape: Architecture, origin: Path) -> WeightSource:
    """The newest that has one. `origin` is --hf-checkpoint."""
    sources = (source for source in (start.actor, start.base) if source and holds_draft(source, shape))
    return next(sources, WeightSource(Format.HUGGING_FACE, origin))
