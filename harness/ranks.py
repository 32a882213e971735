"""Run a function on several gloo ranks, forked from the test process so that nothing is imported twice."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class RankTraceback(Exception):
    """Carries a rank's traceback as the cause of its re-raised error."""


def run_ranks(world_size, fn, *args, timeout=300.0, start_method="fork", backend="gloo"):
    """Return `fn(*args)` of every rank, in rank order. The first error is re-raised and ends the other ranks.

    Ranks that use a GPU need `start_method="spawn"`, and so an importable `fn`.
    """
    context = multiprocessing.get_context(start_method)
    processes, waiting, results = [], {}, [None] * world_size
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(
                    target=_rank_main, args=(rank, world_size, f"{folder}/store", backend, timeout, sender, fn, args)
                )
                process.start()
                sender.close()
                processes.append(process)
                waiting[receiver] = rank
            deadline = time.monotonic() + timeout
            while waiting:
                ready = wait(list(waiting), max(0.0, deadline - time.monotonic()))
                if not ready:
                    raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish in {timeout:g} s")
                for receiver in ready:
                    rank = waiting.pop(receiver)
                    results[rank] = _receive(receiver, rank)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
    return results


def _receive(receiver, rank):
    with receiver:
        try:
            value, trace = pickle.loads(receiver.recv_bytes())
        except EOFError:
            raise RuntimeError(f"rank {rank} died without a result") from None
    if trace is not None:
        raise value from RankTraceback(f"rank {rank}\n{trace}")
    return value


def _rank_main(rank, world_size, store, backend, timeout, sender, fn, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)  # an OpenMP pool does not survive a fork
    try:
        dist.init_process_group(
            backend, f"file://{store}", timedelta(seconds=timeout), world_size=world_size, rank=rank
        )
        message = pickle.dumps((fn(*args), None))
    except BaseException as error:
        message = pickle.dumps((_portable(error), traceback.format_exc()))
    sender.send_bytes(message)
    # Leaving now would break the peers' connections and bury the first error under theirs.
    multiprocessing.parent_process().join(timeout)
    os._exit(0)


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
