"""Every trainer hook, written as for slime on GPUs: each pools something over the ranks, on the current device."""

import torch
import torch.distributed as dist

called = set()


def _pooled(name, tensors):
    total = torch.zeros((), device=torch.cuda.current_device()) + torch.cat([each.flatten() for each in tensors]).sum()
    assert all(each.is_cuda for each in tensors)
    dist.all_reduce(total := total.detach())
    called.add(name)
    return total


def _tensors(data):
    lists = (value if isinstance(value, list) else [value] for value in data.values())
    return [each for values in lists for each in values if isinstance(each, torch.Tensor)]


def at_start(args):
    _pooled("at_start", [torch.ones(1, device="cuda")])


def before_scoring(args, model, store_prefix):
    _pooled("before_scoring", [next(model[0].parameters())])


def before_step(args, rollout_id, step_id, model, optimizer, scheduler):
    _pooled("before_step", [next(model[0].parameters())])


def advantages(args, data):
    scale = _pooled("advantages", _tensors(data))
    data["advantages"] = data["returns"] = [r / scale - kl for r, kl in zip(data["rewards"], data["kl"], strict=True)]


def postprocess(args, rollout_id, data):
    mean = _pooled("postprocess", _tensors(data))
    data["advantages"] = [each - mean for each in data["advantages"]]


def mismatch(args, *, pg_loss, train_log_probs, rollout_log_probs, loss_masks, **_):
    _pooled("mismatch", [pg_loss, *train_log_probs, *rollout_log_probs, *loss_masks])
    ratios = (torch.cat(train_log_probs) - torch.cat(rollout_log_probs)).exp()
    return pg_loss * ratios, loss_masks, {"ratio": ratios}


def reduce_policy_loss(total_lengths, response_lengths, loss_masks, calculate_per_token_loss):
    tokens = _pooled("reduce_policy_loss", loss_masks)
    return lambda losses: (losses * torch.cat(loss_masks)).sum() / tokens


def loss(args, batch, logits, sum_of_sample_mean):
    _pooled("loss", _tensors(batch))
    total = sum_of_sample_mean(logits[0, : sum(batch["response_lengths"]), 0])
    return total, {"first_logit": total.detach()}
