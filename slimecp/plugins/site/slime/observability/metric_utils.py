from slimecp.generation.metrics import has_repetition
from slimecp.plugins.library.metrics import compute_pass_rate, compute_statistics, dict_add_prefix

__all__ = ["compute_pass_rate", "compute_statistics", "dict_add_prefix", "has_repetition"]
