from slimecp.agents.adapters import BaseAdapter
from slimecp.agents.adapters.protocol import flatten_content
from slimecp.agents.trajectory import TurnRecord

__all__ = ["BaseAdapter", "TurnRecord", "flatten_content"]
