"""Runs a command on the null GPU."""

import argparse
import os

from harness.null_gpu import CARDS, environment

parser = argparse.ArgumentParser("python -m harness.null_gpu", description=__doc__)
parser.add_argument("--card", choices=CARDS, default=CARDS[0])
parser.add_argument("--devices", type=int, default=8)
parser.add_argument("--no-compile", action="store_true", help="launch kernels without compiling them")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("give a command")
variables = environment(options.card, options.devices, compile_kernels=not options.no_compile)
os.execvpe(options.command[0], options.command, os.environ | variables)
