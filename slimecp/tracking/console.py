"""Messages on standard error, as plain lines that read well in a terminal and in Ray's job logs."""

import logging

from slimecp.errors import printable

# Libraries that report every request at the INFO level.
_TALKATIVE = ("httpx", "httpx2", "httpcore", "huggingface_hub", "urllib3", "asyncio", "megatron", "numexpr")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
        return f"[{self.formatTime(record, '%H:%M:%S')}] {level}{record.message}"


def set_up_logging(level: int = logging.INFO) -> None:
    """Shows our messages and the plugins'. Does nothing to handlers that the process already has."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=level, handlers=[handler])
    logging.getLogger("slimecp").setLevel(level)
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(max(level, logging.WARNING))
