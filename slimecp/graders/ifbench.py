"""IFBench's strict verdict. Its checkers are not bundled: a checkout of allenai/IFBench must be on PYTHONPATH."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from slimecp.errors import UsageError
from slimecp.graders.stop_tokens import without_end_marks


def require_checkers() -> None:
    if "evaluation_lib" not in sys.modules and find_spec("evaluation_lib") is None:
        raise UsageError(
            "--rm-type ifbench is refused without IFBench's checkers: put a checkout of allenai/IFBench on PYTHONPATH, "
            "and install its requirements"
        )


def compute_ifbench_reward(response: str | None, label: Any, metadata: Mapping[str, Any] | None = None) -> float:
    metadata = metadata or {}
    ids, options = metadata.get("instruction_id_list"), metadata.get("kwargs")
    if not response or not ids:
        return 0.0
    require_checkers()
    import evaluation_lib

    ids = [ids] if isinstance(ids, str) else list(ids)
    options = [*options, *[{}] * len(ids)] if isinstance(options, list) else [options] * len(ids)
    kwargs = [{key: value for key, value in (each or {}).items() if value is not None} for each in options[: len(ids)]]
    prompt = str(metadata.get("prompt_text") or "")
    example = evaluation_lib.InputExample(key=0, instruction_id_list=ids, prompt=prompt, kwargs=kwargs)
    verdict = evaluation_lib.test_instruction_following_strict(example, {prompt: without_end_marks(response)})
    return float(verdict.follow_all_instructions)
