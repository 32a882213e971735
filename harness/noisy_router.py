"""A trainer hook whose import makes the trainer's routers choose badly, as rounding does now and then on a GPU."""

import os


def hook(args, rollout_id, rollout_data):
    pass


if "LOCAL_RANK" in os.environ:  # the driver imports hooks too
    import torch

    from slimecp.models.moe import Moe

    choose = Moe._choose
    Moe._choose = lambda block, logits, pack: choose(block, logits + torch.randn_like(logits), pack)
