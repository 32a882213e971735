from slimecp.plugins.agent.trajectory import TrajectoryManager, TurnRecord

__all__ = ["TrajectoryManager", "TurnRecord"]
