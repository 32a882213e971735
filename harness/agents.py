"""Chat templates that reason and call tools, and an adapter served on loopback."""

from contextlib import contextmanager

from slimecp.agents.serving import run_app_in_thread
from slimecp.cli.quickstart.model import byte_tokenizer

END = "<|im_end|>"
_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call") for slash in ("", "/")]

# As in Qwen's, a reply keeps its reasoning until the user speaks again. `call` and `OPENING` are filled in below.
_TEMPLATE = (
    "{% set question = namespace(at=0) %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{% set question.at = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>tools{{ '\n' }}{{ tools | tojson }}<|im_end|>{{ '\n' }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{% if m.reasoning_content and loop.index > question.at %}"
    "<think>{{ '\n' }}{{ m.reasoning_content }}{{ '\n' }}</think>{{ '\n\n' }}{% endif %}"
    "{{ m.content }}{% for each in m.tool_calls %}{% if m.content or not loop.first %}{{ '\n' }}{% endif %}"
    "<tool_call>{{ '\n' }}{{ call(each.function) }}{{ '\n' }}</tool_call>{% endfor %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
    "{% if enable_thinking is false %}<think>{{ '\n\n' }}</think>{{ '\n\n' }}{% else %}OPENING{% endif %}{% endif %}"
)
JSON_TEMPLATE = (
    "{% macro call(f) %}{{ {'name': f.name, 'arguments': f.arguments} | tojson }}{% endmacro %}"
) + _TEMPLATE.replace("OPENING", "")
XML_TEMPLATE = (
    "{% macro call(f) %}<function={{ f.name }}>{{ '\n' }}{% for key in f.arguments %}{% set v = f.arguments[key] %}"
    "<parameter={{ key }}>{{ '\n' }}{{ v | tojson if v is iterable and v is not string else v }}{{ '\n' }}"
    "</parameter>{{ '\n' }}{% endfor %}</function>{% endmacro %}"
) + _TEMPLATE.replace("OPENING", "<think>{{ '\n' }}")


def agent_tokenizer(template, words=()):
    """One token for each byte, each tag and each of `words`."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*_TAGS, *words])
    tokenizer.chat_template = template
    return tokenizer


@contextmanager
def served(adapter):
    """Yields its address."""
    server = run_app_in_thread(adapter.app, host="127.0.0.1", thread_name="adapter")
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.stop()
