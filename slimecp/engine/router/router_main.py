"""The router's process: the job's own router with `--own`, else sglang-router with its flags."""

import argparse
import os
import sys

KEY_VARIABLE = "SLIMECP_ROUTER_KEY"  # for its control routes


def _run_own(argv: list[str]) -> None:
    from slimecp.engine.router.balancer import Balancer
    from slimecp.engine.router.proxy import Proxy
    from slimecp.images.format import Marks
    from slimecp.system.network import LOOPBACK

    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    for flag in ("--port", "--request-timeout-secs", "--group-size", "--groups"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--marks", type=int, nargs=len(Marks.__annotations__))
    parser.add_argument("--images", action="store_true")
    args = parser.parse_args(argv)
    balancer, is_exposed = Balancer(args.group_size, args.groups), args.host != LOOPBACK
    marks = args.marks and Marks(*args.marks)
    proxy = Proxy(balancer, args.request_timeout_secs, os.environ[KEY_VARIABLE], is_exposed, marks, args.images)
    proxy.serve(args.host, args.port)


def _run_stock(argv: list[str]) -> None:
    # Its own launcher also imports SGLang, which takes far longer than the router.
    from sglang_router.router import Router
    from sglang_router.router_args import RouterArgs

    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    if key := os.environ[KEY_VARIABLE]:
        argv = [*argv, "--control-plane-api-keys", f"job:job:admin:{key}"]
    Router.from_args(RouterArgs.from_cli_args(parser.parse_args(argv))).start()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--own"]:
        _run_own(sys.argv[2:])
    else:
        _run_stock(sys.argv[1:])
