from slimecp.plugins.agent.adapters import BaseAdapter
from slimecp.plugins.agent.adapters.protocol import flatten_content
from slimecp.plugins.agent.trajectory import TurnRecord

__all__ = ["BaseAdapter", "TurnRecord", "flatten_content"]
