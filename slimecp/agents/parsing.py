"""Parts a model's output into reasoning, text and tool calls, with SGLang's parsers.

Those are written for serving, where a guess is better than nothing: they run half a call, or one that the model only
weighed, and drop what they cannot read. Here each gets only the part of the output that is meant for it.
"""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from slimecp.agents.xml_arguments import typed_arguments, written_arguments

type ToolUse = dict[str, Any]  # `name` and `input`
type Tools = list[dict[str, Any]] | None  # OpenAI's function schemas

RAW_ARGUMENTS = "_raw_arguments"
XML_PARSER = "qwen3_coder"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
THINK_START, THINK_END = "<think>", "</think>"

_XML_CALL = re.compile(
    r"<tool_call>\s*<function=([^>\n]+)>((?:(?!<tool_call>).)*?)</function>\s*</tool_call>", re.DOTALL
)
_TEXT_AFTER_A_CALL = re.compile(r"</tool_call>(?!\s*(?:<tool_call>|\Z))")

# A policy that is still learning writes thousands of bad calls. `ill_formed` reports them.
logging.getLogger("sglang.srt.function_call").setLevel(logging.ERROR)


@dataclass(frozen=True)
class ParsedModelOutput:
    reasoning: str
    text: str
    tool_uses: list[ToolUse]
    ill_formed: bool = False


def parse_model_output(
    raw_output: str,
    *,
    tools_schema: Tools,
    tool_parser_name: str | None,
    reasoning_parser_name: str | None,
    prompt_end: str = "",
    cut_off: bool = False,
) -> ParsedModelOutput:
    """The names are those of SGLang's --tool-call-parser and --reasoning-parser.

    `prompt_end` shows whether the template opened the reasoning. `cut_off` says that the model did not end its turn.
    """
    reasoning, text = "", raw_output
    if reasoning_parser_name:
        reasoning, text = _split_reasoning(raw_output, reasoning_parser_name, prompt_end.rstrip(), cut_off)
    if not tools_schema:
        return ParsedModelOutput(reasoning.strip(), text.strip(), [])
    uses: list[ToolUse] = []
    if tool_parser_name:
        text, uses = parse_calls(text, tools_schema, tool_parser_name)
    if not uses and tool_parser_name != XML_PARSER and "<function=" in text:
        text, uses = parse_calls(text, tools_schema, XML_PARSER)
    ill_formed = CALL_START in text or any(RAW_ARGUMENTS in use["input"] for use in uses)
    return ParsedModelOutput(reasoning.strip(), text.strip(), uses, ill_formed)


def parse_calls(text: str, tools: list[dict[str, Any]], parser_name: str) -> tuple[str, list[ToolUse]]:
    """A call that is unfinished, unreadable or of an unknown tool stays in the text."""
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    functions = {each["name"]: each for each in (tool.get("function", tool) for tool in tools)}
    parser = FunctionCallParser([Tool(function=each) for each in functions.values()], parser_name)
    is_xml = isinstance(parser.detector, FunctionCallParser.ToolCallParserEnum[XML_PARSER])

    def read(part: str) -> tuple[str, list[ToolUse]]:
        try:
            rest, calls = parser.parse_non_stream(part)
        except Exception:  # some take any JSON for an object
            return part, []
        if not calls or any(call.name not in functions for call in calls):
            return part, []
        uses = [{"name": call.name, "input": parse_arguments(call.parameters)} for call in calls]
        if is_xml and len(uses) == 1:
            uses[0]["input"] = typed_arguments(uses[0]["input"], part, functions[calls[0].name].get("parameters"))
        return rest, uses

    start, end = (CALL_START, CALL_END) if is_xml else (parser.detector.bot_token, parser.detector.eot_token)
    if CALL_START not in (start or "") or not end:
        return read(text)
    *closed, last = text.split(end)
    kept, uses = [], []
    for piece in closed:
        before, opening, body = piece.rpartition(start)
        rest, found = read(opening + body + end)
        kept += [before, rest]
        uses += found
    return "".join([*kept, last]), uses


def parse_xml_tool_uses(body_text: str, tools_schema: Tools) -> tuple[str, list[ToolUse]]:
    """slime's reading of Qwen3.5's form, for plugins: every value is stripped text. Unknown tools stay in the text."""
    known = {tool.get("function", tool).get("name") for tool in tools_schema or ()}
    uses = []

    def take(call: re.Match[str]) -> str:
        if call[1].strip() not in known:
            return call[0]
        arguments = {key.strip(): value.strip() for key, value in written_arguments(call[2]).items()}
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


def _split_reasoning(text: str, parser_name: str, prompt_end: str, cut_off: bool) -> tuple[str, str]:
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    detector = ReasoningParser(parser_name, stream_reasoning=False).detector
    opening = getattr(detector, "think_start_token", None)
    opened = bool(opening and prompt_end.endswith(opening))
    if opening == THINK_START:
        opened = opened or text.lstrip().startswith(THINK_START)
        if not opened and (prompt_end.endswith(THINK_END) or not (THINK_END in text or detector.force_reasoning)):
            return "", text  # a tag in here is only talked of
        opened, text = True, text.lstrip()
        # SGLang lets a call end the reasoning, as Qwen3.5 may forget to. That holds only for calls that end the turn.
        ends_in_calls = not cut_off and text.rstrip().endswith(CALL_END) and not _TEXT_AFTER_A_CALL.search(text)
        if THINK_END not in text and not ends_in_calls:
            return text.removeprefix(THINK_START), ""
    parser = ReasoningParser(parser_name, stream_reasoning=False, force_reasoning=opened or None)
    reasoning, rest = parser.parse_non_stream(text)
    return reasoning or "", rest or ""
