"""From inside a process on the null GPU: what it has asked of the card and of NCCL, and faults for its next calls."""

import ctypes
from dataclasses import astuple, dataclass, fields
from functools import cache

NCCL_SYSTEM_ERROR, NCCL_REMOTE_ERROR = 2, 6
CUDA_OUT_OF_MEMORY, CUDA_INVALID_HANDLE = 2, 400


@dataclass(frozen=True)
class Counts:
    launches: int  # of kernels, without cuBLAS's and NCCL's
    products: int  # calls to cuBLAS
    copies: int  # and fills
    graph_launches: int
    synchronizations: int  # in which the host waits for the card

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


@dataclass(frozen=True)
class NcclCall:
    name: str  # such as ncclAllReduce. Any opening is ncclCommInitRank, and any closing ncclCommDestroy
    communicator: int
    bytes: int  # by the call's count, which for a gather, a scatter or an all-to-all is one rank's part
    size: int  # of the communicator
    peer: int  # or the root, or -1


class _NcclRecord(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("communicator", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("size", ctypes.c_int),
        ("peer", ctypes.c_int),
    )


@dataclass(frozen=True)
class Fault:
    """It strikes once. `call` is a name or a shell pattern.

    NCCL's calls, cudaMalloc, cudaIpcGetMemHandle and cudaIpcOpenMemHandle can return `error`. A collective that `hangs`
    holds up its stream until its communicator is aborted, and the communicator reports `error` meanwhile, if any.
    A ncclCommInitRank that hangs never returns, unless the communicator is a non-blocking one.
    """

    call: str
    error: int = 0
    hangs: bool = False
    after: int = 0  # calls that still go well

    def inject(self) -> None:
        _library().null_gpu_inject(self.call.encode(), self.error, int(self.hangs), self.after)

    @property
    def variables(self) -> dict[str, str]:
        """For every process that starts with them."""
        return {"NULL_GPU_FAULT": f"{self.call} {self.error} {int(self.hangs)} {self.after}"}


def counts() -> Counts:
    return Counts(*(ctypes.c_long * len(fields(Counts))).in_dll(_library(), "null_gpu_counts"))


def nccl_call_count() -> int:
    return ctypes.c_size_t.in_dll(_library(), "null_gpu_nccl_call_count").value


def nccl_calls(since: int = 0) -> list[NcclCall]:
    """No other thread may be calling NCCL."""
    records = ctypes.POINTER(_NcclRecord).in_dll(_library(), "null_gpu_nccl_calls")
    return [
        NcclCall(each.name.decode(), each.communicator, each.bytes, each.size, each.peer)
        for each in (records[index] for index in range(since, nccl_call_count()))
    ]


def open_communicators() -> set[int]:
    calls = nccl_calls()
    opened = {each.communicator for each in calls if each.name == "ncclCommInitRank"}
    return opened - {each.communicator for each in calls if each.name == "ncclCommDestroy"}


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
