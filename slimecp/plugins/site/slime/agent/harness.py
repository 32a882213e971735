from slimecp.plugins.agent.harness import BaseHarness, ClaudeCodeHarness, CodexHarness, HarnessContext

__all__ = ["BaseHarness", "ClaudeCodeHarness", "CodexHarness", "HarnessContext"]
