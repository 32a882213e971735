"""Adapts slime's trainer-side hooks, with their dicts of per-sample lists, to `LossHooks`.

Hooks always get whole responses, as they do in slime at CP 1, whatever the CP size here. Their tensors are on the
rank's device, as in slime: under NCCL a hook could not pool a statistic over the ranks from host memory.
"""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.hooks.args import flat_args
from slimecp.hooks.loading import Hook, configured_hook
from slimecp.losses.advantages import reward_side_kl
from slimecp.losses.hooks import LossHooks, Metrics, Predictions
from slimecp.losses.responses import Response, ResponseBatch
from slimecp.plugins.logits import LogitsNeeded, LogitsStandIn

# slime's key for each per-token field of a Response.
_FIELDS = {
    "loss_masks": "mask",
    "log_probs": "old_log_probs",
    "ref_log_probs": "ref_log_probs",
    "rollout_log_probs": "rollout_log_probs",
    "teacher_log_probs": "teacher_log_probs",
    "values": "values",
    "advantages": "advantages",
    "returns": "returns",
}


def load_trainer_hooks(config: Config) -> LossHooks:
    args, device = flat_args(config), torch.device(config.device)

    def adapted(key: str, adapter: Any) -> Any:
        hook = configured_hook(args, key)
        return partial(adapter, hook, args) if hook else None

    is_custom = config.algorithm.loss_type == "custom_loss"
    own_loss = configured_hook(args, "custom_loss_function_path") if is_custom else None
    return LossHooks(
        advantages=adapted("custom_advantage_function_path", partial(_advantages, device)),
        postprocess=adapted("rollout_data_postprocess_path", partial(_postprocess, device)),
        mismatch=adapted("custom_tis_function_path", _mismatch),
        reduce_policy_loss=adapted("custom_pg_loss_reducer_function_path", _reduce),
        loss=_OwnLoss(own_loss, args) if own_loss else None,
        at_start=adapted("custom_megatron_init_path", Hook.__call__),
        before_scoring=adapted("custom_megatron_before_log_prob_hook_path", _before_scoring),
        before_step=adapted("custom_megatron_before_train_step_hook_path", _before_step),
    )


def _before_scoring(hook: Hook, args: Namespace, model: torch.nn.Module, prefix: str) -> None:
    hook(args, [model], prefix)  # Megatron's models are lists of pipeline chunks


def _before_step(hook: Hook, args: Namespace, rollout_id: int, step: int, model: torch.nn.Module, *rest: Any) -> None:
    hook(args, rollout_id, step, [model], *rest)


def _advantages(device: torch.device, hook: Hook, args: Namespace, responses: Sequence[Response]) -> None:
    data = _rollout_data(args, responses, device)
    hook(args, data)
    if data.get("advantages") is None or data.get("returns") is None:
        raise JobError(f"{hook.name} must set rollout_data['advantages'] and rollout_data['returns']")
    _write_back(hook, data, responses)


def _postprocess(
    device: torch.device, hook: Hook, args: Namespace, rollout_id: int, responses: Sequence[Response]
) -> None:
    data = _rollout_data(args, responses, device)
    hook(args, rollout_id, data)
    _write_back(hook, data, responses)


def _mismatch(
    hook: Hook, args: Namespace, batch: ResponseBatch, losses: Tensor, old_log_probs: Tensor
) -> tuple[Tensor, Tensor, Metrics]:
    data = _rollout_data(args, batch.responses, batch.device)
    result = hook(
        args,
        pg_loss=losses,
        train_log_probs=list(old_log_probs.split(batch.lengths)),
        **{key: data[key] for key in ("rollout_log_probs", "loss_masks", "total_lengths", "response_lengths")},
    )
    try:
        new_losses, masks, metrics = result
        return new_losses.view_as(losses), torch.cat(list(masks)).view_as(losses).bool(), dict(metrics)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise JobError(f"{hook.name} must return (pg_loss, masks, metrics), one entry per token: {error}") from None


def _reduce(hook: Hook, args: Namespace, batch: ResponseBatch, losses: Tensor, mask: Tensor) -> Tensor:
    total_lengths = [len(response.sequence.tokens) for response in batch.responses]
    reducer = hook(total_lengths, batch.lengths, list(mask.int().split(batch.lengths)), batch.per_token)
    return Hook(hook.name, reducer)(losses)


class _OwnLoss:
    def __init__(self, hook: Hook, args: Namespace) -> None:
        self._hook, self._args, self._needs_logits = hook, args, False

    def __call__(self, batch: ResponseBatch, predictions: Predictions) -> tuple[Tensor, Metrics]:
        if not self._needs_logits:
            data, scores = _loss_data(self._args, batch), predictions.scores()
            try:
                return self._run(
                    batch, data, LogitsStandIn.of(data["unconcat_tokens"], batch.lengths, scores), scores[0]
                )
            except LogitsNeeded as use:
                if self._args.context_parallel_size > 1:
                    raise JobError(
                        f"{self._hook.name} uses the logits themselves ({use}), which --context-parallel-size above 1 "
                        "does not allow. Read them through slime's get_log_probs_and_entropy alone"
                    ) from None
                self._needs_logits = True
        logits = predictions.logits()
        return self._run(batch, _loss_data(self._args, batch, logits.shape[1]), logits, logits)

    def _run(self, batch: ResponseBatch, data: dict[str, Any], logits: Tensor, made: Tensor) -> tuple[Tensor, Metrics]:
        result = self._hook(self._args, data, logits, batch.total)
        try:
            loss, metrics = result
            values = {name: torch.as_tensor(value).to(loss).reshape(()) for name, value in metrics.items()}
            # Other ranks wait for this one's backward pass, even if the loss ignores what the model `made`.
            return loss.reshape(()) + made[:0].sum(), {"loss": loss.reshape(())} | values
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise JobError(f"{self._hook.name} must return (loss, metrics), all scalar tensors: {error}") from None


def _loss_data(args: Namespace, batch: ResponseBatch, padded_length: int = 0) -> dict[str, Any]:
    data = _rollout_data(args, batch.responses, batch.device)
    stream = torch.cat(data["tokens"])
    padding = max(0, padded_length - len(stream))
    lengths = data["total_lengths"] + [padding] * (padding > 0)
    boundaries = torch.tensor([0, *lengths], device=batch.device).cumsum(0).int()
    return data | {
        "unconcat_tokens": data["tokens"],
        "tokens": torch.nn.functional.pad(stream, (0, padding))[None],
        "packed_seq_params": SimpleNamespace(
            qkv_format="thd",
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        ),
    }


def _rollout_data(args: Namespace, responses: Sequence[Response], device: torch.device) -> dict[str, Any]:
    sequences = [response.sequence for response in responses]
    data: dict[str, Any] = {
        "tokens": [torch.tensor(sequence.tokens, dtype=torch.long, device=device) for sequence in sequences],
        "total_lengths": [len(sequence.tokens) for sequence in sequences],
        "response_lengths": [sequence.response_length for sequence in sequences],
        "rewards": [sequence.reward for sequence in sequences],
        "raw_reward": [sequence.raw_reward for sequence in sequences],
        "truncated": [int(sequence.truncated) for sequence in sequences],
        "sample_indices": [sequence.index for sequence in sequences],
        "rollout_mask_sums": torch.tensor([float(response.mask_total) for response in responses], device=device),
        "kl": [reward_side_kl(response, args.kl_coef, args.kl_loss_type).to(device) for response in responses],
    }
    for key, field in _FIELDS.items():
        values = [getattr(response, field) for response in responses]
        dtype = torch.int32 if key == "loss_masks" else torch.float32
        complete = all(value is not None for value in values)
        data[key] = [value.to(device, dtype, copy=True) for value in values] if complete else None
    return data


def _write_back(hook: Hook, data: Mapping[str, Any], responses: Sequence[Response]) -> None:
    returns_before = [response.returns for response in responses]
    for key, field in _FIELDS.items():
        if data.get(key) is None:
            continue
        if [len(value) for value in data[key]] != [len(response.mask) for response in responses]:
            raise JobError(f"{hook.name}: rollout_data[{key!r}] must hold one entry per response token of each sample")
        for response, value in zip(responses, data[key], strict=True):
            dtype = torch.bool if key == "loss_masks" else torch.float32
            setattr(response, field, torch.as_tensor(value).detach().to("cpu", dtype))
    for response, before, total in zip(responses, returns_before, _mask_totals(hook, data, responses), strict=True):
        response.hook_mask_total = total
        if response.returns is not None and (before is None or not torch.equal(before, response.returns)):
            response.has_hook_returns = True


def _mask_totals(hook: Hook, data: Mapping[str, Any], responses: Sequence[Response]) -> list[float]:
    try:
        totals = [float(total) for total in data["rollout_mask_sums"]]
    except (KeyError, TypeError, ValueError, RuntimeError):
        totals = []
    if len(totals) != len(responses) or not all(0 <= total < math.inf for total in totals):
        raise JobError(f"{hook.name}: rollout_data['rollout_mask_sums'] must hold one count for each sample")
    return totals
