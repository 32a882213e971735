from slimecp.agents.e2b_sandbox import E2BSandbox
from slimecp.agents.local_sandbox import LocalSandbox, SandboxEnded
from slimecp.agents.sandbox import ExecResult, FileContent, Sandbox, ensure_agent_user, exec_and_wait

__all__ = [
    "E2BSandbox",
    "ExecResult",
    "FileContent",
    "LocalSandbox",
    "Sandbox",
    "SandboxEnded",
    "ensure_agent_user",
    "exec_and_wait",
]
