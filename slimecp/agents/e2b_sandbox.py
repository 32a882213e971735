"""A `Sandbox` on E2B, or on a service with its API. The `e2b` package is the user's to install."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import httpx

from slimecp.agents.sandbox import ExecResult, FileContent
from slimecp.errors import UsageError

logger = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 1.0
_IMAGE_KEY_VARIABLE = "SLIME_AGENT_SANDBOX_IMAGE_METADATA_KEY"


class E2BSandbox:
    def __init__(
        self,
        image: str,
        *,
        timeout: int | None = None,
        image_metadata_key: str | None = None,
        rpc_retries: int | None = None,
        size: str | None = None,
    ) -> None:
        self.image, self.timeout, self.size = image, timeout or 3600, size or "md"
        self.image_metadata_key = image_metadata_key or os.environ.get(_IMAGE_KEY_VARIABLE)
        self.rpc_retries = 6 if rpc_retries is None else max(1, rpc_retries)
        self.sandbox_id = ""
        self._remote: Any = None

    async def __aenter__(self) -> "E2BSandbox":
        if not self.image_metadata_key:
            raise UsageError(f"set {_IMAGE_KEY_VARIABLE} to the metadata key by which your service chooses an image")
        try:
            from e2b import AsyncSandbox
        except ImportError:
            raise UsageError("E2BSandbox needs the `e2b` package: uv pip install e2b") from None
        prefix, slash, _ = self.image_metadata_key.rpartition("/")
        metadata = {self.image_metadata_key: self.image, f"{prefix}{slash}size": self.size}
        self._remote = await AsyncSandbox.create(timeout=self.timeout, metadata=metadata)
        self.sandbox_id = self._remote.sandbox_id
        return self

    async def __aexit__(self, *exception: Any) -> None:
        try:
            await self._remote.kill()
        except Exception as error:
            logger.warning("Could not end the sandbox %s, which lives until its timeout: %s", self.sandbox_id, error)

    async def exec(
        self,
        cmd: str,
        *,
        user: str = "root",
        env: dict[str, str] | None = None,
        timeout: float = 120,
        check: bool = False,
        idempotent: bool = True,
    ) -> ExecResult:
        try:
            result = await self._retried(
                lambda: self._remote.commands.run(cmd, user=user, envs=env, timeout=timeout), idempotent
            )
        except Exception as error:
            if not hasattr(error, "exit_code"):  # e2b raises the result of a command that failed
                raise
            result = error
        if check and result.exit_code:
            raise RuntimeError(f"{cmd[:120]!r} exited with {result.exit_code}: {result.stderr[-400:]}")
        return result.exit_code, result.stdout or "", result.stderr or ""

    async def write_file(self, path: str, content: FileContent, *, user: str = "root") -> None:
        data = await asyncio.to_thread(content.read_bytes) if isinstance(content, Path) else content
        await self._retried(lambda: self._remote.files.write(path, data, user=user))

    async def read_file(self, path: str, *, user: str = "root") -> str:
        """Empty if it cannot be read."""
        try:
            return await self._retried(lambda: self._remote.files.read(path, user=user))
        except Exception as error:
            logger.info("Could not read %s in the sandbox %s: %s", path, self.sandbox_id, error)
            return ""

    async def _retried(self, call: Callable[[], Awaitable[Any]], idempotent: bool = True) -> Any:
        for attempt in range(self.rpc_retries - 1 if idempotent else 0):
            try:
                return await call()
            except Exception as error:
                if not _is_transient(error):
                    raise
                logger.warning("Retrying a call to the sandbox %s: %r", self.sandbox_id, error)
            await asyncio.sleep(FIRST_WAIT_SECONDS * 2**attempt)
        return await call()


def _is_transient(error: Exception) -> bool:
    """e2b's subclasses name lasting causes; it raises the base class for a gateway's errors."""
    in_transport = isinstance(error, ConnectionError | httpx.TransportError) or "httpcore" in type(error).__module__
    return in_transport or type(error).__name__ == "SandboxException"
