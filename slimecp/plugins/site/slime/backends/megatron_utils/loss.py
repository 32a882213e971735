from slimecp.plugins.library.losses import icepop_function, vanilla_tis_function

__all__ = ["icepop_function", "vanilla_tis_function"]
