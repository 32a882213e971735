"""Real sizes on a GPU, and toy ones on a CPU, where the point is only to keep these checks working."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
START_METHOD = "spawn" if ON_GPU else "fork"
KEY_HEADS, VALUE_HEADS, DIM = (4, 12, 128) if ON_GPU else (1, 1, 16)
ATTENTION = {"heads": 6, "kv_heads": 1, "dim": 256} if ON_GPU else {"heads": 2, "kv_heads": 1, "dim": 16}
# The long sample crosses several ranks, and is split into spans on each.
LENGTHS = [1, 3, 63, 65, 4500, 130] if ON_GPU else [30, 2]
# The largest error as a share of the largest value. bf16 keeps 8 bits, and the kernels round several times.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float32: 2e-4}
# Changes to a tiny checkpoint's shapes: a GPU's kernels are made for the real head sizes.
MODEL = (
    {"hidden_size": 256, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    if ON_GPU
    else {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
)
