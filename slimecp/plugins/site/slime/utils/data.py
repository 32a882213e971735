from slimecp.plugins.library.datasets import Dataset, read_file

__all__ = ["Dataset", "read_file"]
