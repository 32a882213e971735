"""Weights & Biases and TensorBoard, with slime's run names, folders and axes."""

import os
import secrets
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slimecp.config import Config
from slimecp.errors import UsageError


class Wandb:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its crash reports go to a third party
        import wandb

        flags = config.tracking
        group = name = flags.wandb_group
        if group and flags.wandb_random_suffix:
            # From the run's id, so that a resumed run keeps its name.
            suffix = f"{zlib.crc32(flags.wandb_run_id.encode()):08x}" if flags.wandb_run_id else secrets.token_hex(4)
            group = name = f"{group}_{suffix}"
        if flags.wandb_dir:
            Path(flags.wandb_dir).mkdir(parents=True, exist_ok=True)
        login: dict[str, Any] = {"api_key": flags.wandb_key, "base_url": flags.wandb_host}
        try:
            self._run = wandb.init(
                entity=flags.wandb_team,
                project=flags.wandb_project,
                group=group,
                name=name,
                id=flags.wandb_run_id,
                resume="allow" if flags.wandb_run_id and flags.wandb_mode != "offline" else None,
                mode=flags.wandb_mode,
                dir=flags.wandb_dir,
                config=config.public(),
                # Its metadata would store the command line, keys included.
                settings=wandb.Settings(x_disable_meta=True, **{key: value for key, value in login.items() if value}),
            )
        except (wandb.Error, ValueError) as error:
            cause = str(error).replace(flags.wandb_key, "***") if flags.wandb_key else str(error)
            raise UsageError(f"--use-wandb: {cause}") from None
        self._known: set[str] = set()

    def write(self, metrics: Mapping[str, Any], axis: str) -> None:
        for name in metrics.keys() - self._known:
            self._run.define_metric(name, step_metric=None if name == axis else axis)
        self._known.update(metrics)
        self._run.log(dict(metrics))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, config: Config) -> None:
        # torch's SummaryWriter would import torch into the driver.
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        flags = config.tracking
        experiment = flags.tb_experiment_name or time.strftime("%Y%m%d_%H%M%S")
        default = Path("tensorboard_log", flags.tb_project_name or "slimecp", experiment)
        self._writer = EventFileWriter(os.environ.get("TENSORBOARD_DIR") or str(default))

    def write(self, metrics: Mapping[str, Any], axis: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=int(metrics[axis]))
        for name, value in metrics.items():
            if name != axis and isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()
