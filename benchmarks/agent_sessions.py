"""What long sessions cost an adapter: the memory of many, and the time of a turn by the turns before it.

    python -m benchmarks.agent_sessions [--sessions 1024] [--tokens 131072] [--turns 200] [--served 3]

`--served` sessions are tool loops over HTTP, against an engine that answers at once. A fifth of their tokens are
sampled, and a token stands for four characters. A turn's time is the process's CPU time without that of the agent's
and the engine's threads. For memory, the last one is copied until `--sessions` are open, and the resident size is read.
"""

import argparse
import http.client
import json
import pickle
import statistics
import sys
import time

import numpy as np
import orjson
import psutil
from aiohttp import web

from benchmarks.tables import table
from harness.agents import END, XML_TEMPLATE, agent_tokenizer, served
from slimecp.agents.adapters import OpenAIAdapter
from slimecp.agents.adapters.chat_completions import ChatCompletions
from slimecp.agents.history import History
from slimecp.agents.serving import run_app_in_thread

_WORD = " log"
_TOOLS = [
    {"type": "function", "function": {"name": "read", "parameters": {"properties": {"part": {"type": "integer"}}}}}
]
_CALL = (
    "</think>Reading on.<tool_call>\n<function=read>\n<parameter=part>\n1\n</parameter>\n</function>\n</tool_call>"
    + END
)
_TURN_MARKUP_TOKENS = 23


def instant_engine(output):
    reply = {"meta_info": {"output_token_logprobs": [[-0.5, token, None] for token in output], "weight_version": "1"}}
    text = json.dumps(reply)

    async def generate(request):
        await request.read()
        return web.Response(text=text)

    app = web.Application(client_max_size=2**30)
    app.router.add_post("/generate", generate)
    return run_app_in_thread(app, host="127.0.0.1")


def converse(url, sid, turns, result, engine):
    """For each turn: the prompt's tokens, the adapter's seconds, and those of reading and writing the history alone."""
    engine_clock = time.pthread_getcpuclockid(engine.thread.ident)

    def adapters_time():
        return time.process_time() - time.thread_time() - time.clock_gettime(engine_clock)

    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    messages, rows = [{"role": "user", "content": "Read the log."}], []
    for _ in range(turns):
        body = json.dumps({"messages": messages, "tools": _TOOLS}).encode()
        started = adapters_time()
        connection.request("POST", ChatCompletions.route, body, {"Authorization": f"Bearer {sid}"})
        reply = json.load(connection.getresponse())
        whole, length = adapters_time() - started, reply["usage"]["prompt_tokens"]
        ids = np.full(length, 270, np.int32)
        started = time.thread_time()
        History.of(ChatCompletions(json.loads(body)).call().messages, _TOOLS, {})
        read = time.thread_time()
        orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)
        rows.append((length, whole, read - started, time.thread_time() - read))
        messages += [reply["choices"][0]["message"], {"role": "tool", "content": result}]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"sessions": 1024, "tokens": 2**17, "turns": 200, "served": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    tokenizer, a_turn = agent_tokenizer(XML_TEMPLATE, [_WORD]), options.tokens // options.turns
    call = tokenizer.encode(_CALL)
    output = tokenizer.encode(_WORD) * max(1, a_turn // 5 - len(call)) + call
    engine, result = instant_engine(output), _WORD * (a_turn - len(output) - _TURN_MARKUP_TOKENS)
    adapter = OpenAIAdapter(tokenizer=tokenizer, sglang_url=f"http://127.0.0.1:{engine.port}")
    with served(adapter) as url:
        runs = []
        for sid in map(str, range(options.served)):
            adapter.open_session(sid)
            runs.append(converse(url, sid, options.turns, result, engine))
    engine.stop()

    rows, span = [], options.turns // 10
    for first in (0, (options.turns - span) // 2, options.turns - span):
        turns = [turn for each in runs for turn in each[first : first + span]]
        length, whole, reading, writing = map(statistics.median, zip(*turns, strict=True))
        times = {"A turn": whole, "Reading the request": reading, "Writing the engine's": writing}
        times["The rest"] = whole - reading - writing
        row = {"Turns": f"{first + 1} to {first + span}", "Prompt tokens": int(length)}
        rows.append(row | {f"{name}, ms": round(1000 * seconds, 1) for name, seconds in times.items()})
    print(table(rows))

    sys.setrecursionlimit(100 * options.turns + 1000)
    stored, before = pickle.dumps(adapter.manager.get(sid).record), psutil.Process().memory_info().rss
    for number in range(options.sessions):
        adapter.open_session(f"copy {number}")
        adapter.manager.get(f"copy {number}").record = pickle.loads(stored)
    gib, tokens = (psutil.Process().memory_info().rss - before) / 2**30, runs[-1][-1][0] + len(output)
    print(f"{options.sessions:,} open sessions of {tokens:,} tokens in {options.turns} turns: {gib:.2f} GiB")


if __name__ == "__main__":
    main()
