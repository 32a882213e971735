from slimecp.generation.loss_masks import MultiTurnLossMaskGenerator

__all__ = ["MultiTurnLossMaskGenerator"]
