from slimecp.plugins.library.losses import icepop_function, vanilla_tis_function
from slimecp.plugins.logits import get_log_probs_and_entropy

__all__ = ["get_log_probs_and_entropy", "icepop_function", "vanilla_tis_function"]
