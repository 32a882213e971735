"""Rows of Parquet files."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from slimecp.data.files.row import Row
from slimecp.errors import UsageError

_BATCH_ROWS = 32  # a row may be megabytes long, and the sizes in a file's footer do not show it
_BUFFER_BYTES = 2**20


def read_parquet(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Reads only `columns`, since the others may be far larger than the prompts."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            keys, wanted = schema.names, [key for key in schema.names if key in columns or not columns]
            unpadders = {key: unpad for key in wanted if (unpad := _unpadder(schema.field(key).type))}
            number = 0
            for batch in file.iter_batches(batch_size=_BATCH_ROWS, columns=wanted, use_threads=False):
                for values in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    values.update((key, unpad(values[key])) for key, unpad in unpadders.items())
                    yield Row(path, number, None, values, keys)
        pyarrow.default_memory_pool().release_unused()  # a page of images may be tens of megabytes
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from None


def _unpadder(kind: Any) -> Callable[[Any], Any] | None:
    """Parquet gives every object the fields of all the others in its column, as nulls, and templates print them.

    A field that is null in every row, such as a schema's `"default": null`, was written so, and stays.
    """
    from pyarrow import types

    if types.is_struct(kind):
        inner = {field.name: _unpadder(field.type) for field in kind}
        always_null = {field.name for field in kind if types.is_null(field.type)}
        return lambda value: (
            value
            and {
                key: unpad(item) if (unpad := inner[key]) else item
                for key, item in value.items()
                if item is not None or key in always_null
            }
        )
    if types.is_map(kind) and (unpad_item := _unpadder(kind.item_type)):
        return lambda value: value and {key: unpad_item(item) for key, item in value.items()}
    if not types.is_map(kind) and kind.num_fields == 1 and (unpad_each := _unpadder(kind.field(0).type)):
        return lambda value: value and [unpad_each(item) for item in value]
    return None
