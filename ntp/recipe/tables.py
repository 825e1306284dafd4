"""Reading parquet and Arrow files, and the folders that `datasets` saves."""

import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ntp import UsageError

TABLE_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather")
_BATCH_ROWS = 256


def is_saved_dataset(folder: Path) -> bool:
    """By `save_to_disk`."""
    one = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return one or ((folder / "dataset_dict.json").is_file() and any(folder.glob("*/*.arrow")))


def saved_files(folder: Path) -> list[Path]:
    """Of its train split, if it has several. Its folder may also have what `map` has cached."""
    datasets = _library("datasets", folder)
    try:
        dataset = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:
        raise UsageError(f"Cannot read {folder}: {_reason(error)} Check data.path.") from None
    if isinstance(dataset, dict):
        if "train" not in dataset and len(dataset) > 1:
            raise UsageError(
                f"{folder} has no train split. Name one of its folders: {', '.join(dataset)}."
            )
        dataset = dataset["train" if "train" in dataset else next(iter(dataset))]
    return [Path(file["filename"]) for file in dataset.cache_files]


def rows(
    path: Path, choose: Callable[[Sequence[str]], list[str]], on_read: Callable[[int], None]
) -> Iterator[dict[str, Any]]:
    """With the columns that `choose` picks from the file's. `on_read` gets bytes consumed."""
    arrow, position = _library("pyarrow", path), 0
    try:
        with path.open("rb") as file:
            for batch in _batches(file, path, choose):
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield from batch.slice(start, _BATCH_ROWS).to_pylist()
                on_read(max(0, file.tell() - position))
                position = max(position, file.tell())
        on_read(path.stat().st_size - position)
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise UsageError(
            f"Cannot read {path} as parquet or Arrow: {_reason(error)} If it is cut off, copy it "
            "again."
        ) from None


def plain(value: Any) -> Any:
    """A cell of nested data, without the nulls that a table has for the keys that a row lacks."""
    if isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return [*map(plain, value)] if isinstance(value, list) else _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _batches(
    file: IO[bytes], path: Path, choose: Callable[[Sequence[str]], list[str]]
) -> Iterator[Any]:
    """With no threads, since this process forks the workers."""
    head = file.read(6)
    file.seek(0)
    if head.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
        table = _library("pyarrow.parquet", path).ParquetFile(file, **options)
        columns = choose(table.schema_arrow.names)
        yield from table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        return
    ipc = _library("pyarrow.ipc", path)
    opened = ipc.open_file if head == b"ARROW1" else ipc.open_stream
    reader = opened(file, options=ipc.IpcReadOptions(use_threads=False))
    columns = choose(reader.schema.names)
    indexed = head == b"ARROW1"
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader:
        (chosen := batch.select(columns)).validate(full=True)
        yield chosen


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f'{path} needs {name.partition(".")[0]}: run pip install ".[data]" in the checkout.'
        ) from None


def _reason(error: Exception) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:300].rstrip(".") + "."
