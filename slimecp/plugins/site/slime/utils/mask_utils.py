from slimecp.data.loss_masks import MultiTurnLossMaskGenerator

__all__ = ["MultiTurnLossMaskGenerator"]
