"""Reads rectangles out of a distributed checkpoint.

torch's own reader loads a whole chunk for every request that touches it, and a converted checkpoint has one chunk
per tensor. Mapping the chunk instead lets each rank hold only its share. torch never checks the CRCs that it stores
in a chunk, so the first use of one does.
"""

import functools
import mmap
import zipfile
import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch.distributed.checkpoint.utils import _create_file_view

from slimecp.blocks.table import matrix_shape
from slimecp.errors import UsageError
from slimecp.weights.dcp_folder import Chunk, Tile


def read_tiles(tiles: Iterable[Tile], target: torch.Tensor, row: int = 0, column: int = 0) -> None:
    """Fills `target` with the rectangle of the tiled matrix that starts at `row` and `column`."""
    mapped = functools.lru_cache(maxsize=1)(_map_chunk)
    height, width = target.shape
    for tile in tiles:
        top, bottom = max(row, tile.row), min(row + height, tile.row + tile.height)
        left, right = max(column, tile.column), min(column + width, tile.column + tile.width)
        if top < bottom and left < right:
            source = mapped(tile.chunk)[tile.leading]
            source = source.reshape(matrix_shape(source.shape))[tile.chunk_row + top - tile.row :, left - tile.column :]
            target[top - row : bottom - row, left - column : right - column] = source[: bottom - top, : right - left]


def _map_chunk(chunk: Chunk) -> torch.Tensor:
    try:
        with chunk.path.open("rb") as file:
            # On the meta device, torch reads the description and notes where the values lie.
            view = _create_file_view(file, chunk.offset, chunk.size)
            layout = torch.load(view, map_location="meta", weights_only=True)  # type: ignore[arg-type]
        storage = layout.untyped_storage()
        # Copy-on-write, because torch refuses read-only arrays.
        start, size = chunk.offset + storage._checkpoint_offset, storage.nbytes()
        _check_crcs(chunk, start, size, chunk.path.stat().st_mtime_ns)
        data = np.memmap(chunk.path, np.uint8, "c", start, size)
        values = torch.frombuffer(data, dtype=layout.dtype)
        return values.as_strided(layout.shape, layout.stride(), layout.storage_offset()).view(chunk.shape)
    except Exception as error:  # zip, pickle and file errors have no common base
        cause = str(error).partition("\n")[0][:200]
        raise UsageError(f"the checkpoint file {chunk.path} is damaged at byte {chunk.offset}: {cause}") from None


class _MappedFile(mmap.mmap):
    def seekable(self) -> bool:
        return True


@functools.lru_cache(maxsize=2**16)
def _check_crcs(chunk: Chunk, start: int, size: int, modified: int) -> None:
    """The values are checked where they will be read, `start` and `size`, so a wrong place is noticed too."""
    with (
        chunk.path.open("rb") as file,
        _MappedFile(file.fileno(), chunk.offset + chunk.size, access=mmap.ACCESS_READ) as up_to_its_end,
        zipfile.ZipFile(up_to_its_end) as archive,  # type: ignore[call-overload]  # an archive is read from its end
    ):
        for member in archive.infolist():
            if not member.CRC:  # torch can be told to store none
                continue
            if not member.filename.endswith("/data/0"):
                archive.read(member)
            elif zlib.crc32(np.memmap(chunk.path, np.uint8, "r", start, size)) != member.CRC:
                raise ValueError("a tensor does not match its checksum")
