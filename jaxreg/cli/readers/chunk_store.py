"""Parsed batches, in memory or in a temporary Arrow IPC file."""

import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from jaxreg.cli.readers.options import ROW_COLUMN

# Beyond 80 MB of numbers, the copies that a fit in memory makes would exceed the program's size.
_MAX_LOADED_CELLS = 10_000_000


class BatchList:
    """A list of record batches that can move to an unnamed file, one IPC stream for each."""

    def __init__(self) -> None:
        self._entries: list[Any] = []  # the batches, or their offsets in the file
        self.file: IO[bytes] | None = None

    def move_to_disk(self) -> None:
        if self.file is None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            batches, self._entries = self._entries, []
            for batch in batches:
                self.append(batch)

    def append(self, batch: pa.RecordBatch) -> None:
        if self.file is None:
            self._entries.append(batch)
            return
        try:
            self._entries.append(self.file.seek(0, 2))
            with pa.ipc.new_stream(self.file, batch.schema) as writer:
                writer.write_batch(batch)
            self.file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot store the rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
                "to a directory with more space."
            ) from error

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> pa.RecordBatch:
        if self.file is None:
            return self._entries[index]
        self.file.seek(self._entries[index])
        return pa.ipc.open_stream(self.file).read_next_batch()


class ChunkStore:
    """A re-iterable table of frames, indexed by row number, with one dtype for each column.

    `stream` stores it on disk; by default it goes there if it is large. `categoricals` maps the
    columns to make categorical to whether they are ordered.
    """

    def __init__(
        self,
        batches: Iterable[pa.RecordBatch],
        stream: bool | None,
        categoricals: Mapping[str, bool],
    ) -> None:
        self._batches, self._starts, self.row_count = BatchList(), [], 0
        self._schema, self._nullable_names = pa.schema([]), set[str]()
        categories: dict[str, pd.Index] = {}
        for batch in batches:
            self._starts.append(self.row_count)
            self.row_count += len(batch)
            is_large = self.row_count * (batch.num_columns - 1) > _MAX_LOADED_CELLS
            if stream or (stream is None and is_large):
                self._batches.move_to_disk()
            self._batches.append(batch)
            self._schema = pa.unify_schemas(
                [self._schema, batch.schema], promote_options="permissive"
            )
            self._nullable_names.update(n for n in batch.schema.names if batch[n].null_count)
            for name in categoricals:  # Parquet stores a declared order only for strings
                is_declared = pa.types.is_dictionary(batch[name].type)
                values = batch[name].dictionary if is_declared else batch[name].drop_null()
                new = pd.Index(values.to_pandas())
                merged = categories.get(name, new).append(new).unique()
                categories[name] = merged if is_declared else merged.sort_values()
        self._categories = {
            name: (values, categoricals[name]) for name, values in categories.items()
        }

    @property
    def is_streamed(self) -> bool:
        return self._batches.file is not None

    def _build_frame(self, indices: Iterable[int]) -> pd.DataFrame:
        batches = [self._batches[index].cast(self._schema, safe=False) for index in indices]
        table = pa.Table.from_batches(batches)
        frame = table.to_pandas(split_blocks=True)
        for name in self._nullable_names:  # float64 would merge integers above 2**53
            if pa.types.is_integer(kind := table[name].type):
                dtype = pd.Int64Dtype() if kind != pa.uint64() else pd.UInt64Dtype()
                frame[name] = table[name].to_pandas(types_mapper={kind: dtype}.get)
        for name, (values, is_ordered) in self._categories.items():
            column = frame[name].astype("category")
            frame[name] = column.cat.set_categories(values, ordered=is_ordered)
        return frame.set_index(ROW_COLUMN).rename_axis(None)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return (self._build_frame([index]) for index in range(len(self._batches)))

    def load(self) -> pd.DataFrame:
        return self._build_frame(range(len(self._batches)))

    def get_row_number(self, position: int) -> int:
        """Return the number in the file of the row at the zero-based `position`."""
        index = bisect_right(self._starts, position) - 1
        return self._batches[index][ROW_COLUMN][position - self._starts[index]].as_py()
