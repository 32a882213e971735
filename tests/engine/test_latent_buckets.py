import torch

from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import table_tensors
from slimecp.config.architecture import read_architecture
from slimecp.engine.sync.buckets import into_buckets
from slimecp.weights.fp8 import Fp8Format


def test_the_projections_that_sglang_joins_share_a_bucket_of_any_size(checkpoint):
    tensors = table_tensors(weight_table(read_architecture(checkpoint("deepseek_v3"))))
    plain = [(name, torch.ones(tensor.shape)) for name, tensor in tensors.items()]
    for weights, each in ((plain, 1), (Fp8Format().for_engines(plain), 2)):
        buckets = [[name for name, _ in bucket.tensors] for bucket in into_buckets(weights, 1)]
        joined = [[sum(part in name for name in names) for part in (".q_a_proj", ".kv_a_proj")] for names in buckets]
        assert [counts for counts in joined if any(counts)] == [[each, each]] * 4
