"""The critic's weights: their table, and where they come from.

Its checkpoints lie in a folder of their own. Each is finished under its temporary name before the actor's is
committed, and both manifests hold one `pair_id`. So the actor's commit decides for both, and the critic's pointer file
is never read to resume.
"""

from dataclasses import replace
from pathlib import Path

from slimecp.blocks import Architecture
from slimecp.blocks.model_table import OUTPUT_PARAMETER, policy_table
from slimecp.blocks.table import Entry, HfTensor, Part, Split
from slimecp.config import Config
from slimecp.config.critic import critic_config
from slimecp.config.sections.critic import default_critic_folder
from slimecp.errors import UsageError
from slimecp.weights.check import check_model
from slimecp.weights.checkpoint_folder import (
    MANIFEST_FILE,
    Manifest,
    iteration_folder,
    latest_folder,
    read_manifest,
    run_folder,
)
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.start import Format, StartPoint, WeightSource, find_source

_BIAS = "output_layer.bias"


def critic_table(shape: Architecture, tensor_parallel_size: int = 1) -> list[Entry]:
    """The value head takes the output matrix's place, and is stored under slime's names. A critic drafts nothing."""
    body = [entry for entry in policy_table(shape, tensor_parallel_size) if entry.parameter != OUTPUT_PARAMETER]
    head = {"weight": HfTensor(OUTPUT_PARAMETER, (1, shape.hidden_size)), "bias": HfTensor(_BIAS, (1,))}
    entries = (Entry.stacking(f"value_head.{name}", Split.NONE, each, float32=True) for name, each in head.items())
    return body + [replace(entry, part=Part.HEAD) for entry in entries]


def stored_table(source: WeightSource, shape: Architecture, tensor_parallel_size: int = 1) -> list[Entry]:
    """A critic starts from a critic's weights or from a policy's."""
    return (critic_table if _has_value_head(source) else policy_table)(shape, tensor_parallel_size)


def find_critic_start(config: Config, actor: StartPoint) -> StartPoint:
    """Its `actor` is the source of the critic's weights."""
    load, save = (folder and Path(folder) for folder in (config.critic.critic_load, config.critic.critic_save))
    pair = actor.resumed if actor.resumed and actor.resumed.pair_id else None
    found = _partner(pair, [save, load]) if pair else None
    named = None
    if found is None and load and not (pair and save and load.resolve() == save.resolve()):
        named = find_source(load)
    if pair and not (found or named):
        beside = Path(default_critic_folder(run_folder(actor.actor.folder)))
        if (found := _partner(pair, [beside])) is None:
            folders = " or ".join(dict.fromkeys(str(each) for each in (save, load, beside) if each))
            raise UsageError(
                f"{actor.actor.folder} was saved together with a critic, which is not in {folders}. Give its folder "
                "as --critic-load; to start a new critic, give a policy's weights there"
            )
    source, resumed = found or (named or actor.actor, None)
    may_lack_state = critic_config(config).checkpoint.no_load_optim or config.checkpoint.after_restart
    if resumed and resumed.adam_steps is None and not may_lack_state:
        raise UsageError(f"{source.folder} was saved without optimizer state; add --no-load-optim to resume")
    existing = latest_folder(save) if save and config.checkpoint_folder else None
    if existing and source.folder.parent.resolve() != existing.parent.resolve():
        raise UsageError(
            f"the critic's folder {save} already holds the checkpoint {existing.name} of another run; "
            "move it away, or give another --critic-save"
        )
    return StartPoint(source, None, resumed, actor.first_rollout_id)


def check_critic_start(config: Config, actor: StartPoint) -> str:
    """Raises UsageError if the critic cannot start, and otherwise says how it will."""
    start = find_critic_start(config, actor)
    check_model(config, start.actor, stored_table(start.actor, config.architecture))
    if start.resumed:
        return f"The critic resumes from {start.actor.folder}"
    head = "and a new optimizer" if _has_value_head(start.actor) else "and a new value head"
    is_empty = config.critic.critic_load and not start.actor.folder.is_relative_to(config.critic.critic_load)
    why = f"{config.critic.critic_load} holds no weights. " if is_empty else ""
    return f"{why}The critic starts with the weights in {start.actor.folder} {head}"


def _has_value_head(source: WeightSource) -> bool:
    return source.format is not Format.HUGGING_FACE and any(key.endswith(_BIAS) for key in read_metadata(source.folder))


def _partner(actor: Manifest, roots: list[Path | str | None]) -> tuple[WeightSource, Manifest] | None:
    """It may still have its temporary name, or have been set aside by a run that was rolled back."""
    name = iteration_folder(Path(), actor.rollout_id).name
    for root in map(Path, filter(None, roots)):
        for folder in sorted(root.glob(f"{name}*")):
            if (folder / MANIFEST_FILE).exists() and (manifest := read_manifest(folder)).pair_id == actor.pair_id:
                return WeightSource(Format.OURS, folder), manifest
    return None
