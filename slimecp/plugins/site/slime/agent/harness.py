from slimecp.agents.harness import BaseHarness, ClaudeCodeHarness, CodexHarness, HarnessContext

__all__ = ["BaseHarness", "ClaudeCodeHarness", "CodexHarness", "HarnessContext"]
