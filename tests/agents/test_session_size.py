"""A session's memory, and the text that a turn tokenises, follow its length and not its turns."""

import gc
import tracemalloc

import numpy as np
import pytest

from harness.agents import END, XML_TEMPLATE, agent_tokenizer
from slimecp.agents.history import History
from slimecp.agents.prompts import Conversation, PromptWriter
from slimecp.agents.session import Sampled, Session
from slimecp.agents.token_tree import as_tokens
from slimecp.agents.trajectory import TrajectoryManager, TurnRecord

TURNS, TOKENS_A_TURN = 100, 400
BYTES_A_TOKEN = 20  # a copy of the history in each turn would take 200


def bytes_held(build):
    gc.collect()
    tracemalloc.start()
    try:
        kept = build()
        gc.collect()
        with_it = tracemalloc.get_traced_memory()[0]
        del kept
        gc.collect()
        return with_it - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("role", ["tool", "user"])
def test_a_session_holds_each_token_once(role):
    """After a user's message the template drops the reasoning, so that every turn is rendered anew."""
    tokenizer, lengths = agent_tokenizer(XML_TEMPLATE), []
    output = as_tokens(tokenizer.encode(f"hm\n</think>\n\nok{END}"))
    tokenizer.encode = lambda text, **_: lengths.append(len(text)) or np.frombuffer(text.encode(), np.uint8)

    def converse():
        session, writer, messages = Session(), PromptWriter(tokenizer, True), [{"role": "user", "content": "q"}]
        for _ in range(TURNS):
            history, reply = History.of(messages, None, {}), {"role": "assistant", "content": "ok"}
            echoed = session.echoed_turn(messages, history)
            prompt = writer.write(Conversation(messages, None, {}), echoed, history.last_reply, None)
            session.record(history, prompt, Sampled(output, np.zeros(len(output)), "stop"), reply, False)
            messages += [reply, {"role": role, "content": "x" * TOKENS_A_TURN}]
        return session

    assert 4 < bytes_held(converse) / (TURNS * TOKENS_A_TURN) < BYTES_A_TOKEN
    assert (max(lengths) < 2 * TOKENS_A_TURN) == (role == "tool")


def test_so_does_slimes_manager():
    def converse():
        manager, messages = TrajectoryManager(), []
        for turn in range(1, TURNS + 1):
            messages += [{"role": "user", "content": "more"}, {"role": "assistant", "content": "ok"}]
            record = TurnRecord([7] * (turn * TOKENS_A_TURN), [7], "stop")
            manager.record_turn("s", turn=record, prompt_messages=messages[:-1], response_message=messages[-1])
        return manager

    assert 4 < bytes_held(converse) / (TURNS * TOKENS_A_TURN) < BYTES_A_TOKEN
