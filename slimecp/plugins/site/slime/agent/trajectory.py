from slimecp.agents.trajectory import TrajectoryManager, TurnRecord

__all__ = ["TrajectoryManager", "TurnRecord"]
