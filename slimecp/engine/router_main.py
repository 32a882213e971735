"""The process of sglang-router. Its own launcher also imports SGLang, which takes far longer than the router."""

import argparse

from sglang_router.router import Router
from sglang_router.router_args import RouterArgs

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    Router.from_args(RouterArgs.from_cli_args(parser.parse_args())).start()
