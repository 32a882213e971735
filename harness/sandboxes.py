"""Skips tests of the local sandbox on a machine that cannot run one."""

import functools
import os
import shutil
import subprocess

import pytest


@functools.cache
def _obstacle():
    """Asks bubblewrap itself, so that a fault of ours is no reason to skip."""
    if not (shutil.which("bwrap") and os.path.exists("/usr/bin/python3")):
        return "bubblewrap or /usr/bin/python3 is not installed"
    user = [] if os.geteuid() else ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    options = "--unshare-all --unshare-user --disable-userns --ro-bind / / --proc /proc --dev /dev"
    tried = subprocess.run([*user, "bwrap", *options.split(), "true"], capture_output=True, text=True, cwd="/")
    return tried.returncode and f"bubblewrap cannot make namespaces here: {tried.stderr.strip()}"


@pytest.fixture
def bubblewrap():
    if reason := _obstacle():
        pytest.skip(reason)
