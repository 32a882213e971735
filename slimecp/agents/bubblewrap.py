"""Starts a program in namespaces of its own, where it sees the system's programs and nothing of the user's."""

import errno
import os
import platform
import shutil
import socket
import struct
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from slimecp.agents.sandbox import AGENT_USER
from slimecp.errors import UsageError

HOME = f"/home/{AGENT_USER}"
NAMESPACES = ("--unshare-all", "--unshare-user", "--disable-userns")  # in a nested one, it could mount more disk

_ID, _NOBODY = "1000", "65534"
_SHARED_MEMORY_BYTES = 64 * 2**20
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib64")
# Not all of /usr: images keep projects in /usr/src and /usr/local.
_SYSTEM = [f"/usr/{name}" for name in (*_PROGRAM_FOLDERS, "libexec", "include", "share")]
_SYSTEM += ["/etc/alternatives", "/etc/ld.so.cache"]
_VARIABLES = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": HOME, "USER": AGENT_USER, "LANG": "C.UTF-8"}
_FILES = {
    "/etc/passwd": f"{AGENT_USER}:x:{_ID}:{_ID}::{HOME}:/bin/bash\n",
    "/etc/group": f"{AGENT_USER}:x:{_ID}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
}

# Numbers on x86-64 and on Arm. No namespace hides the user's keyring, and the others hold memory outside any process.
_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURE, _SOCKET = (0xC000003E, 0xC00000B7), (41, 198)
_REFUSED_CALLS = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "io_uring_setup": (425, 425),
}


def start(program: list[str], line: socket.socket, disk_bytes: int, read_only: Sequence[Path]) -> subprocess.Popen:
    """`line` is the program's input and output. It is the first process, and the others end with it."""
    if not (bwrap := shutil.which("bwrap")):
        raise UsageError("LocalSandbox needs bubblewrap 0.8 or later: apt-get install bubblewrap")
    # The kernel does not limit root's processes, and root owns the files of /proc that set it up.
    command = [] if os.geteuid() else ["setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"]
    command += [bwrap, *NAMESPACES, "--uid", _ID, "--gid", _ID]
    command += ["--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--new-session", "--clearenv"]
    for name, value in _VARIABLES.items():
        command += ["--setenv", name, value]
    command += _mounts(disk_bytes, read_only)
    with ExitStack() as stack:
        passed: list[int] = []

        def descriptor(content: bytes) -> str:
            passed.append(os.memfd_create("sandbox"))
            stack.callback(os.close, passed[-1])
            os.pwrite(passed[-1], content, 0)
            return str(passed[-1])

        for path, text in _FILES.items():
            command += ["--file", descriptor(text.encode()), path]
        command += ["--seccomp", descriptor(_call_filter()), "--chdir", HOME, "--", *program]
        return subprocess.Popen(
            command,
            stdin=line.fileno(),
            stdout=line.fileno(),
            stderr=subprocess.PIPE,
            pass_fds=passed,
            env={"PATH": os.defpath},
            cwd="/",
            start_new_session=True,
        )


def _mounts(disk_bytes: int, read_only: Sequence[Path]) -> list[str]:
    mounts = ["--size", str(disk_bytes), "--tmpfs", "/", "--dir", "/tmp", "--dir", HOME, "--proc", "/proc"]
    mounts += ["--dev", "/dev", "--size", str(min(disk_bytes, _SHARED_MEMORY_BYTES)), "--tmpfs", "/dev/shm"]
    mounts += ["--remount-ro", "/dev"]
    for path in _SYSTEM:
        mounts += ["--ro-bind-try", path, path]
    for path in (f"/{name}" for name in _PROGRAM_FOLDERS):
        mounts += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    for path in map(os.path.abspath, read_only):
        mounts += ["--ro-bind", path, path]
    return mounts


def _call_filter() -> bytes:
    """A seccomp program. It also refuses the sockets by which a virtual machine reaches its host without a network."""
    machine = _MACHINES.index(platform.machine())
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    number, architecture, first_argument, x32_calls = 0, 4, 16, 2**30
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.ENOSYS)
    # An operation, the steps to skip if it holds and if it does not, and its operand.
    steps = [(load, 0, 0, architecture), (if_equal, 1, 0, _ARCHITECTURE[machine]), refuse]
    steps += [(load, 0, 0, number), (if_at_least, 0, 1, x32_calls), refuse]
    for numbers in _REFUSED_CALLS.values():
        steps += [(if_equal, 0, 1, numbers[machine]), refuse]
    steps += [(if_equal, 0, 3, _SOCKET[machine]), (load, 0, 0, first_argument), (if_equal, 0, 1, socket.AF_VSOCK)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, refuse, allow])
