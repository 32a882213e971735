from slimecp.sample import Sample

__all__ = ["Sample"]
