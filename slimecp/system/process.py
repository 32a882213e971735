"""A server process whose output goes to a file and which cannot outlive the process that started it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_STOP_SECONDS = 60
_TAIL_LINES = 30
_LONGEST_TEMP_PATH = 16  # servers put Unix sockets in their scratch folder, and a socket's path has 107 bytes at most


class ServerProcess:
    """Runs `python -m module arguments` with a scratch folder of its own as TMPDIR."""

    def __init__(
        self, module: str, arguments: Sequence[str], environment: Mapping[str, str], log_path: Path | None = None
    ) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        self.scratch = Path(tempfile.mkdtemp(prefix="scp-", dir=None if short else "/tmp"))
        self.log_path = log_path or self.scratch / "log"
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        # -P keeps files in the working directory, or beside the supervisor, from shadowing real modules.
        python = [sys.executable, "-P"]
        command = [*python, str(_SUPERVISOR), str(os.getpid()), str(self.scratch), *python, "-m", module, *arguments]
        # The log stays open, so that it can be read after the scratch folder has gone.
        self._log = self.log_path.open("a+b")
        self._log_start = self._log.tell()
        self._process = subprocess.Popen(
            command,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(added_import_paths()),
                "PYTHONUNBUFFERED": "1",
                "TMPDIR": str(self.scratch),
                **environment,
            },
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches the job alone, which then stops its servers in order
        )

    def exit_status(self) -> int | None:
        return self._process.poll()

    def log_tail(self) -> str:
        log = self._log.fileno()
        start = max(self._log_start, os.fstat(log).st_size - 65536)
        lines = os.pread(log, 65536, start).decode(errors="replace").splitlines()
        # SGLang's dump of its settings is one very long line, and may hold keys.
        return "\n".join(line[:400] for line in lines[-_TAIL_LINES:] if "server_args=" not in line)

    def kill(self) -> None:
        """Its exit status and its log can still be read."""
        self._process.send_signal(signal.SIGRTMIN)  # see the supervisor
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._log.close()


def added_import_paths() -> list[str]:
    """The entries of `sys.path` that a fresh interpreter might lack."""
    paths = (os.path.abspath(entry) for entry in sys.path)
    own = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"))
    return list(dict.fromkeys(path for path in paths if not path.startswith(own)))
