"""Rows of Parquet files."""

from collections.abc import Collection, Iterator
from pathlib import Path

from slimecp.errors import UsageError
from slimecp.generation.files.row import Row


def read_parquet(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Reads only `columns`, since the others may be far larger than the prompts."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            keys = file.schema_arrow.names
            number = 0
            for batch in file.iter_batches(batch_size=4096, columns=[key for key in keys if key in columns]):
                for values in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    yield Row(path, number, None, values, keys)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from None
