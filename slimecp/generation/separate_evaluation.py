"""Evaluation on engines of its own. Plugins get other `args` and another `GenerateState`, which name those."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from slimecp.errors import JobError
from slimecp.generation import http
from slimecp.generation.rollout_function import RolloutFnEvalOutput
from slimecp.generation.sources import evaluation_source
from slimecp.generation.state import GenerateState
from slimecp.generation.watchdog import Engines, Watchdog
from slimecp.generation.window import Window


class SeparateEvaluation:
    def __init__(self, job_state: GenerateState, engines: Engines) -> None:
        self.args = args = copy.copy(job_state.args)
        policy, own = (args.sglang_router_ip, args.sglang_router_port), (engines.router_ip, engines.router_port)
        args.sglang_model_routers = {
            name: own if at == policy else at for name, at in args.sglang_model_routers.items()
        }
        self._state = job_state.twin(args)
        self._state.connect(engines)
        source = evaluation_source(args)
        assert source
        self._source, self.engines, self.watchdog = source, engines, Watchdog(engines)
        self.url, tokens = http.router_url(*own), engines.window
        self.window = Window(tokens, lambda: self._state.tokenizer) if tokens else None
        self.is_running = False

    def run(self, rollout_id: int, data_source: Any, is_stopping: Callable[[], bool]) -> RolloutFnEvalOutput:
        """Blocks. One may run at a time."""
        self._state.rollout_id, self._state.aborted = rollout_id, False
        with self._running(), self.watchdog.watching(is_stopping, goes_on=lambda: False):
            output = self._source.evaluate(rollout_id, data_source)
        samples = (each for result in output.data.values() for each in result.get("samples") or ())
        # A frozen model's version is no number.
        versions = {str(version) for each in samples for version in each.weight_versions if str(version).isdigit()}
        if others := versions - {str(self.engines.weight_version)}:
            raise JobError(
                f"the evaluation of weight version {self.engines.weight_version} has samples of version {min(others)}. "
                f"{http.KEPT_ADDRESS}"
            )
        return output

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.is_running = True
        try:
            with self._state.standing_in():
                yield
        finally:
            self.is_running = False
