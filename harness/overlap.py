"""Records which computations are issued between the start of each collective and the wait for it.

    with tracing_overlap() as exchanges:
        run()
    assert "mm" in exchanges[0].hidden_behind

It works on gloo and on the fake process group. A blocking collective hides behind nothing.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch._dynamo  # a dispatch mode imports it, and forked ranks would each do so again
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slimecp.ops.kernels import interpreter


@dataclass
class Exchange:
    name: str  # of the c10d operator
    hidden_behind: list[str] = field(default_factory=list)  # aten operators and interpreted Triton kernels, in order
    awaited: bool = False


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.exchanges, self.in_flight = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            self.exchanges.append(Exchange(name))
            # While this wrapper of the work lives, the caller is handed the same one.
            boxed = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.ScriptObject)]
            self.in_flight[dist.Work.unbox(boxed[-1])] = self.exchanges[-1]
        elif not operator.is_view and "empty" not in name:
            self.computed(name)
        return result

    def computed(self, name):
        for exchange in self.in_flight.values():
            exchange.hidden_behind.append(name)


@contextmanager
def tracing_overlap():
    """Yields the list of exchanges, in the order they start."""
    recorder, wait, interpret = _Recorder(), dist.Work.wait, interpreter.interpret

    def noting_wait(work, *args, **kwargs):
        if exchange := recorder.in_flight.pop(work, None):
            exchange.awaited = True
        return wait(work, *args, **kwargs)

    def noting_kernel(kernel, *args):
        recorder.computed(kernel.fn.__name__)
        interpret(kernel, *args)

    with patch.object(dist.Work, "wait", noting_wait), patch.object(interpreter, "interpret", noting_kernel), recorder:
        yield recorder.exchanges
