"""How a model writes its replies: which of SGLang's parsers read them, and where one ends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from slimecp.agents.parsing import CALL_END, THINK_START, ParsedModelOutput, Tools, parse_calls, parse_model_output
from slimecp.agents.session import Sampled
from slimecp.agents.token_tree import Tokens
from slimecp.data.tokenizer import Tokenizer
from slimecp.errors import UsageError
from slimecp.graders.stop_tokens import without_end_marks

logger = logging.getLogger(__name__)

_THINK_TAG_PARSER = "qwen3"
_USUAL_TOOL_PARSERS = ("qwen3_coder", "qwen", "llama3")
_PROMPT_END_TOKENS = 32
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": _SCHEMA}}
_USE = {"name": "weather", "input": {"city": "Oslo"}}


@dataclass(frozen=True)
class Reading:
    output: ParsedModelOutput
    stop_text: str | None  # that ended the reply, and is no part of it


@dataclass(frozen=True)
class ReplyFormat:
    tokenizer: Tokenizer
    tool_parser: str | None
    reasoning_parser: str | None
    expects_reasoning: bool = True  # if not, only a reply that opens the tag itself has any
    template_knows_reasoning: bool = False
    thinking_option: str = "enable_thinking"  # the template's switch

    @classmethod
    def of(cls, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> Self:
        """A parser that is None or "auto" is chosen from the chat template."""
        tool_parser, reasoning_parser = (None if name == "auto" else name for name in (tool_parser, reasoning_parser))
        _check_names(tool_parser, reasoning_parser)
        if not getattr(tokenizer, "chat_template", None):
            return cls(tokenizer, tool_parser, reasoning_parser)
        from sglang.srt.parser import template_detection as detection

        template = tokenizer.chat_template
        template = template if isinstance(template, str) else tokenizer.get_chat_template(tools=[_TOOL])
        forced, switch = detection.detect_reasoning_pattern(template)
        detected = detection.detect_reasoning_parser(template, tokenizer, switch, forced)
        expects_reasoning = bool(reasoning_parser or detected)
        # R1's parser takes all text for reasoning until it is closed. SGLang names it for any template with the tags.
        reasoning_parser = reasoning_parser or (_THINK_TAG_PARSER if detected in (None, "deepseek-r1") else detected)
        if not tool_parser:
            likely = detection.detect_tool_call_parser(template, tokenizer, switch, forced)
            tool_parser = _parser_that_reads_the_template(tokenizer, likely)
        logger.info("Agents' replies are read by the parsers %s (tools) and %s", tool_parser, reasoning_parser)
        option = (switch and switch.toggle_param) or cls.thinking_option
        return cls(tokenizer, tool_parser, reasoning_parser, expects_reasoning, detected is not None, option)

    def read(self, prompt: Tokens, sampled: Sampled, tools: Tools, stops: Sequence[str]) -> Reading:
        text = self._decode(sampled.tokens)
        cut_off = sampled.finish_reason == "length"
        found = [(at, stop) for stop in stops if not cut_off and (at := text.find(stop)) >= 0]
        stop_text = min(found)[1] if found else None
        ending = stop_text or ("" if sampled.stop_token is None else self._decode([sampled.stop_token]))
        if ending and ending != CALL_END:  # which the call needs
            text = text.partition(ending)[0] if stop_text else text.removesuffix(ending)
        may_reason = self.expects_reasoning or text.lstrip().startswith(THINK_START)
        output = parse_model_output(
            without_end_marks(text.removesuffix(getattr(self.tokenizer, "eos_token", None) or "")),
            tools_schema=tools,
            tool_parser_name=self.tool_parser,
            reasoning_parser_name=self.reasoning_parser if may_reason else None,
            prompt_end=self._decode(prompt[-_PROMPT_END_TOKENS:]) if self.reasoning_parser else "",
            cut_off=cut_off or bool(stop_text),
        )
        return Reading(output, stop_text)

    def _decode(self, tokens: Sequence[int] | Tokens) -> str:
        return self.tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False) if len(tokens) else ""


def _check_names(tool_parser: str | None, reasoning_parser: str | None) -> None:
    if not (tool_parser or reasoning_parser):
        return
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    for option, name, known in (
        ("tool_parser", tool_parser, FunctionCallParser.ToolCallParserEnum),
        ("reasoning_parser", reasoning_parser, ReasoningParser.DetectorMap),
    ):
        if name and name not in known:
            raise UsageError(f"{option}: SGLang has no {name!r}. It has {', '.join(sorted(known))}")


def _parser_that_reads_the_template(tokenizer: Tokenizer, likely: str | None) -> str | None:
    """SGLang goes by a template's wording: it has no parser for Qwen2.5, and DeepSeek's if one always reasons."""
    question = [{"role": "user", "content": "Will it rain?"}]
    call = {"type": "function", "function": {"name": _USE["name"], "arguments": _USE["input"]}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    try:
        asked = tokenizer.apply_chat_template(question, tools=[_TOOL], tokenize=False, add_generation_prompt=True)
        answered = tokenizer.apply_chat_template([*question, reply], tools=[_TOOL], tokenize=False)
    except Exception:  # a template may raise anything
        return likely
    written = without_end_marks(answered.removeprefix(asked))
    names = (name for name in (likely, *_USUAL_TOOL_PARSERS) if name)
    return next((name for name in names if parse_calls(written, [_TOOL], name)[1] == [_USE]), likely)
