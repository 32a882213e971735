"""The outcome of one check."""

import textwrap
from dataclasses import dataclass
from typing import Literal

_INDENT = " " * 9


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warning", "problem"]  # a problem stops a job; a warning may slow or limit one
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        lines = "\n".join(filter(None, (self.text, self.remedy and f"-> {self.remedy}")))
        return self.status.ljust(len(_INDENT)) + textwrap.indent(lines, _INDENT).lstrip()
