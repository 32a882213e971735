"""Parts a model's output into reasoning, text and tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

type ToolUse = dict[str, Any]  # `name` and `input`
type Tools = list[dict[str, Any]] | None  # OpenAI's function schemas

RAW_ARGUMENTS = "_raw_arguments"

_XML_CALL = re.compile(
    r"<tool_call>\s*<function=([^>\n]+)>((?:(?!<tool_call>).)*?)</function>\s*</tool_call>", re.DOTALL
)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>((?:(?!<parameter=).)*?)</parameter>", re.DOTALL)


@dataclass(frozen=True)
class ParsedModelOutput:
    reasoning: str
    text: str
    tool_uses: list[ToolUse]
    ill_formed: bool = False


def parse_model_output(
    raw_output: str, *, tools_schema: Tools, tool_parser_name: str | None, reasoning_parser_name: str | None
) -> ParsedModelOutput:
    """The names are those of SGLang's --tool-call-parser and --reasoning-parser."""
    reasoning, text = _split_reasoning(raw_output, reasoning_parser_name) if reasoning_parser_name else ("", raw_output)
    uses: list[ToolUse] = []
    if tools_schema and tool_parser_name:
        rest, uses = _parse_calls(text, tools_schema, tool_parser_name)
        text = rest if uses else text
    if tools_schema and not uses:
        text, uses = parse_xml_tool_uses(text, tools_schema)
    return ParsedModelOutput(reasoning.strip(), text.strip(), uses, any(RAW_ARGUMENTS in use["input"] for use in uses))


def parse_xml_tool_uses(body_text: str, tools_schema: Tools) -> tuple[str, list[ToolUse]]:
    """Qwen3.5's form. A call of an unknown tool stays in the text."""
    known = {tool.get("function", tool).get("name") for tool in tools_schema or ()}
    uses = []

    def take(call: re.Match[str]) -> str:
        if call[1].strip() not in known:
            return call[0]
        arguments = {key.strip(): value.strip() for key, value in _XML_PARAMETER.findall(call[2])}
        uses.append({"name": call[1].strip(), "input": arguments})
        return ""

    return _XML_CALL.sub(take, body_text), uses


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """What is not a JSON object is kept, under `_raw_arguments`."""
    try:
        parsed = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {RAW_ARGUMENTS: arguments}


def _split_reasoning(text: str, parser_name: str) -> tuple[str, str]:
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    reasoning, rest = (
        part or "" for part in ReasoningParser(parser_name, stream_reasoning=False).parse_non_stream(text)
    )
    if not reasoning and "</think>" in rest:  # the generation prompt held the opening tag
        reasoning, _, rest = rest.partition("</think>")
    return reasoning, rest


def _parse_calls(text: str, tools: list[dict[str, Any]], parser_name: str) -> tuple[str, list[ToolUse]]:
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    rest, calls = FunctionCallParser([Tool(**tool) for tool in tools], parser_name).parse_non_stream(text)
    return rest, [{"name": call.name, "input": parse_arguments(call.parameters)} for call in calls]
