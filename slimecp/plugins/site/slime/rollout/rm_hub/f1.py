from slimecp.graders.f1 import f1_precision_recall as f1_score
from slimecp.graders.f1 import normalize_answer

__all__ = ["f1_score", "normalize_answer"]
