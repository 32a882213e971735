from slimecp.plugins.library.metrics import TensorboardAdapter as _TensorboardAdapter

__all__ = ["_TensorboardAdapter"]
