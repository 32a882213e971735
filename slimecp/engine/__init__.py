"""SGLang servers, their router, and the weight sync that feeds them. Imports neither Ray nor torch."""

from slimecp.engine.fleet import EngineFleet
from slimecp.engine.options import plugin_attributes

__all__ = ["EngineFleet", "plugin_attributes"]
