"""Speculative decoding: whether the engines' draft exists, can run on their device, and outlives a weight sync."""

from collections.abc import Collection, Mapping
from typing import Any

from slimecp.blocks.table import Part
from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.weights.hf_folder import read_headers

_PREFIX = "--sglang-speculative-"
_OWN_HEAD = ("EAGLE", "NEXTN")  # without a draft's path, these take the checkpoint's MTP head
_ON_A_CPU = {"algorithm", "num-steps", "eagle-topk", "num-draft-tokens", "draft-model-path"}


def check_speculation(config: Config, values: Mapping[str, Any], arguments: Collection[str]) -> None:
    """Raises `UsageError`. `arguments` are what the server will be given, and `values` what they mean."""
    if not values.get("sglang_speculative_algorithm"):
        return
    path, steps = values["sglang_speculative_draft_model_path"], values["sglang_speculative_num_steps"]
    branches, tokens = values["sglang_speculative_eagle_topk"], values["sglang_speculative_num_draft_tokens"]
    check_draft_survives_sync(config, path, config.model_dir, config.checkpoint.hf_checkpoint)
    own_head = uses_own_head(config, values)
    is_sized = not values["sglang_speculative_adaptive"] and (steps, branches, tokens) != (None, None, None)
    if own_head and is_sized and min(steps or 0, branches or 0) < 1:
        raise UsageError(
            f"give both {_PREFIX}num-steps and {_PREFIX}eagle-topk, each 1 or more; or neither of them and no "
            f"{_PREFIX}num-draft-tokens, for a chain of three guesses"
        )
    if config.device != "cpu":
        for threshold in ("single", "acc"):
            if values[f"sglang_speculative_accept_threshold_{threshold}"] < 1:
                raise UsageError(
                    f"{_PREFIX}accept-threshold-{threshold} below 1 favours the draft's guesses. The samples would "
                    "not be the policy's, and no log-prob would show it"
                )
        return
    if not own_head:
        raise UsageError(
            f"on a CPU the draft must be the checkpoint's own MTP head: give {_PREFIX}algorithm EAGLE or NEXTN, "
            f"without {_PREFIX}draft-model-path"
        )
    if (branches or 1) > 1:
        raise UsageError(f"{_PREFIX}eagle-topk {branches} drafts a tree, which needs a GPU; on a CPU give 1")
    given = {word.removeprefix("--speculative-") for word in arguments if word.startswith("--speculative-")}
    if others := sorted(given - _ON_A_CPU):
        raise UsageError(f"{_PREFIX}{others[0]} needs a GPU")


def check_head_exists(config: Config, values: Mapping[str, Any]) -> None:
    """SGLang would draft with uninitialised weights, and only be slow."""
    if (
        not (uses_own_head(config, values) and config.known_architecture)
        or config.cluster.rollout_external_engine_addrs
    ):
        return
    if not any(config.model_dir.glob("*.safetensors")):  # a plan needs no weights, and a job says that they are missing
        return
    if not any(config.architecture.addition_of(name) is Part.DRAFT for name in read_headers(config.model_dir)):
        raise UsageError(
            f"{_PREFIX}algorithm {values['sglang_speculative_algorithm']} drafts with the MTP head, and "
            f"{config.model_dir} has none (no tensor named mtp.*). transformers drops the head when it saves a model; "
            "give the released one as --hf-checkpoint and your weights as --ref-load, or leave the flag out"
        )


def check_draft_survives_sync(config: Config, draft: str | None, *model_paths: object) -> None:
    """Raises `UsageError` if `draft` is a model of its own, which a sync would overwrite."""
    if config.fleets.role == "frozen" or not _is_separate(draft, *model_paths):
        return
    if config.cluster.update_weight_transport == "disk":
        raise UsageError(
            f"--update-weight-transport disk cannot be used with the separate draft model {draft}: SGLang would load "
            "the policy's export into the draft too. The default transport leaves a draft alone"
        )
    if config.architecture.trains_draft:
        raise UsageError(
            f"--mtp-num-layers cannot be used with the separate draft model {draft}: each sync would load the "
            "trainer's weights into it. Leave out one of the two"
        )


def uses_own_head(config: Config, values: Mapping[str, Any]) -> bool:
    if (values.get("sglang_speculative_algorithm") or "").upper() not in _OWN_HEAD:
        return False
    path = values["sglang_speculative_draft_model_path"]
    return not _is_separate(path, config.model_dir, config.checkpoint.hf_checkpoint)


def _is_separate(draft: str | None, *model_paths: object) -> bool:
    return bool(draft) and draft not in [str(path) for path in model_paths]
