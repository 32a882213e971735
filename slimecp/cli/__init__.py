"""The `slimecp` command. Each subcommand is a module here with `main(argv) -> int`, imported only when it runs."""

import difflib
import importlib
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence

from slimecp import __version__
from slimecp.errors import JobError, Terminated, UsageError
from slimecp.system.stop_signals import STOP_SIGNALS, drop_unread_output, handling, ignore_stop_signals

COMMANDS = {
    "train": "run one job, with slime's flags",
    "plan": "tell whether a job fits in GPU memory, without a GPU",
    "data": "load the prompt file as training would",
    "quickstart": "train a small hybrid model on this machine",
    "init": "write random starting weights for a config.json",
    "export": "turn a checkpoint into a Hugging Face folder",
    "report": "write an HTML page of one or more runs",
    "doctor": "check the installation and the devices",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"slimecp {__version__}")
        return 0
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        print(f"error: unknown command {command!r}{hint}\n\n{_usage()}" if command else _usage(), file=sys.stderr)
        return 2
    return run_command(lambda: importlib.import_module(f"slimecp.cli.{command}").main(rest))


def run_command(command: Callable[[], int]) -> int:
    """Runs a command and turns its expected failures into a message and an exit status.

    It masks the keys in `sys.argv`, so `command` must have its arguments already.
    """
    from slimecp.config.secrets import hide_secrets
    from slimecp.tracking import set_up_logging

    hide_secrets()
    set_up_logging()
    if os.getcwd() not in sys.path:  # plugins live there
        sys.path.insert(0, os.getcwd())
    with handling(STOP_SIGNALS, _terminate):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a job submitted to our own Ray inherits a block
        return _exit_status(command)


def _exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except (UsageError, JobError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as stop:
        number = stop.number if isinstance(stop, Terminated) else signal.SIGINT
        drop_unread_output()
        print(f"Stopped by {number.name}", file=sys.stderr)
        return 128 + number
    except BrokenPipeError:
        if not _output_closed():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 128 + signal.SIGPIPE


def _terminate(number: int, _: object) -> None:
    ignore_stop_signals()  # a repeat must not interrupt the clean-up
    raise Terminated(number)


def _output_closed() -> bool:
    """Whether the reader of standard output has gone, as after `| head`."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _usage() -> str:
    lines = "".join(f"\n  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return f"usage: slimecp COMMAND [FLAGS]\n{lines}\n\n`slimecp COMMAND --help` lists a command's flags."
