"""The driver's check of the adapters that a job starts from. Only a job that has some waits for torch to load."""

from slimecp.config import Config
from slimecp.weights.start import StartPoint


def check_stored_adapters(config: Config, start: StartPoint) -> None:
    if start.base and (start.resumed or config.lora.lora_adapter_path):
        from slimecp.lora.start import check_adapters

        check_adapters(config, start)
