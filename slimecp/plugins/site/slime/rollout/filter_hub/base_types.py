from slimecp.generation.oversampling import DynamicFilterOutput

__all__ = ["DynamicFilterOutput"]
