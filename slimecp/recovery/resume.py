"""What a job takes over from the checkpoint that it starts from, besides weights and data."""

import json
import logging
import os
import secrets
from dataclasses import replace
from pathlib import Path

from slimecp.config import Config
from slimecp.config.architecture import read_architecture
from slimecp.config.passthrough import SERVER_PREFIX, passthrough_tokens, split_passthrough
from slimecp.config.rope_override import FLAG, Override
from slimecp.config.settings import changed_settings
from slimecp.weights.checkpoint_folder import MANIFEST_FILE, latest_folder, read_manifest, run_folder
from slimecp.weights.start import Format, StartPoint

logger = logging.getLogger(__name__)


def from_own_checkpoint(config: Config) -> Config:
    """--auto-resume."""
    options = config.checkpoint
    latest = latest_folder(Path(options.save)) if options.auto_resume and options.save else None
    if not (latest and (latest / MANIFEST_FILE).exists()):
        return config
    return replace(config, checkpoint=replace(options, load=options.save, after_restart=True))


def as_resumed(config: Config, start: StartPoint) -> Config:
    if start.resumed:
        earlier = start.resumed.rollouts_trained - start.first_rollout_id
        config = replace(config, checkpoint=replace(config.checkpoint, earlier_rollouts=earlier))
    return _with_wandb_run(_with_stored_rope(config, start), start)


def log_changes(config: Config, start: StartPoint) -> None:
    if not start.continues or config.only_evaluates:
        return
    if start.first_rollout_id >= config.rollout.num_rollout:
        logger.info("All %d rollouts have been trained; raise --num-rollout to go on", config.rollout.num_rollout)
    if changes := changed_settings(config, start.continues.flags):
        logger.info("These settings differ from the checkpoint's:%s", "".join(f"\n  {each}" for each in changes))


def _with_stored_rope(config: Config, start: StartPoint) -> Config:
    """The weights were trained for their rotary embedding, so it stays until a job gives another."""
    given = Override.among(config.engine.server_args)
    if given.rope or start.actor.format is not Format.OURS or not (rope := read_manifest(start.actor.folder).rope):
        return config
    logger.info("Keeping the rotary settings of %s: %s", start.actor.folder, json.dumps(rope))
    passed = split_passthrough(config.engine.server_args, ())[1] | {FLAG: [json.dumps(given.others | rope)]}
    engine = replace(config.engine, server_args=passthrough_tokens(passed, SERVER_PREFIX))
    architecture = read_architecture(config.model_dir, Override(rope, given.others))
    return replace(
        config, engine=engine, known_architecture=replace(architecture, additions=config.architecture.additions)
    )


def _with_wandb_run(config: Config, start: StartPoint) -> Config:
    """The run's id is chosen here, so that checkpoints store it with the other flags."""
    tracking = config.tracking
    if not tracking.use_wandb or tracking.wandb_run_id:
        return config
    before, save = start.continues.flags if start.continues else {}, config.checkpoint.save
    # A job that saves elsewhere is a branch, whose curves must not mix with those of the run that it left.
    is_same_run = save and Path(save).resolve() == run_folder(start.actor.folder).resolve()
    is_same_place = all(before.get(key) == getattr(tracking, key) for key in ("wandb_project", "wandb_team"))
    stored = before.get("wandb_run_id") if is_same_run and is_same_place else None
    run_id = os.environ.get("WANDB_RUN_ID") or stored or secrets.token_hex(4)
    return replace(config, tracking=replace(tracking, wandb_run_id=run_id))
