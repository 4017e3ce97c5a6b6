"""Reads rows from files, the Hugging Face Hub and memory, keeping every value exactly as it was written.

Text files bypass the datasets library: it gives each column one inferred type, which turns "025" into 25
and "NA" into a missing value, and it can't say which line is broken.
"""

import csv
import glob
import gzip
import json
import logging
import re
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from forkwise.core import terminal
from forkwise.core.errors import UserError, suggest
from forkwise.data.pictures import set_aside
from forkwise.data.tables import Row, Table, as_text
from forkwise.tasks.math.references import SemicolonCell

logger = logging.getLogger(__name__)

FILES_PREFIX = "hf://datasets/"
MAX_TEXT_BYTES = 2**30
DataSource = Any
"""A path, a folder, a glob or a Hub name as a string; or a list of dicts, a Dataset or a DatasetDict."""
Numbered = Iterator[tuple[int, Any]]
ColumnTest = Callable[[str], object]

_DECODER = json.JSONDecoder()
_NESTED_IMAGE = re.compile(r"\{.*Image\(")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")


class _Shards(list[Path]):
    """The files of one split."""


def download(source: str) -> list[Path]:
    """Returns the cached copies of the files that `hf://datasets/owner/name/pattern` names."""
    from huggingface_hub import snapshot_download

    *repository, pattern = source.removeprefix(FILES_PREFIX).split("/", 2)
    if len(repository) != 2 or not pattern:
        raise UserError(f"Files on the Hub are written as {FILES_PREFIX}owner/name/train.jsonl, unlike {source}.")
    # In the Hub's patterns, `*` also matches a slash, and so `**/` can't match nothing.
    wanted = pattern.replace("**/", "*")
    try:
        folder = snapshot_download("/".join(repository), repo_type="dataset", allow_patterns=wanted)
        files = sorted(path for path in Path(folder).glob(pattern) if path.is_file())
    except Exception as error:  # The library raises several unrelated types.
        raise UserError(f"Can't download {source}: {error}") from error
    if not files:
        raise UserError(f"No file matches {source}.")
    return files


def _downloads_of(source: DataSource) -> list[Path]:
    """Returns the folders that hold the files of a data set from the Hub. Any other source has none."""
    if not isinstance(source, str) or Path(source).expanduser().exists():
        return []
    if not source.startswith(FILES_PREFIX) and not has_splits(source):
        return []
    from datasets.config import EXTRACTED_DATASETS_PATH
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = re.split("[/:]", source.removeprefix(FILES_PREFIX))[:2]
    folders = (Path(HF_HUB_CACHE, "--".join(["datasets", *repository])), Path(EXTRACTED_DATASETS_PATH))
    return [folder.expanduser().resolve() for folder in folders]


def _load_splits(source: str, subset: str | None, streaming: bool) -> Mapping[str, Any]:
    """Returns a data set's splits. With `streaming`, rows on the Hub are only downloaded as they are read."""
    import datasets

    folder = Path(source).expanduser()
    name, _, own_subset = source.partition(":")
    if folder.is_dir() and not any((folder / marker).exists() for marker in ("dataset_dict.json", "state.json")):
        return _shards_in(folder)
    try:
        if not folder.exists():
            return datasets.load_dataset(name, own_subset or subset, **{"streaming": True} if streaming else {})
        saved = datasets.load_from_disk(folder)
    except Exception as error:  # The library raises a dozen unrelated types.
        raise UserError(f"{source} is not a file, and doesn't load as a data set: {error}") from error
    return saved if isinstance(saved, Mapping) else {"train": saved}


def _shards_in(folder: Path) -> dict[str, _Shards]:
    """Returns the files of each split, which `datasets` tells by their names, such as test-00.jsonl."""
    from datasets.data_files import DataFilesDict, get_data_patterns, resolve_pattern

    def readable(files: Iterable[str]) -> _Shards:
        return _Shards(sorted(path for path in map(Path, files) if _format(path) in _READERS))

    base = glob.escape(str(folder.resolve()))
    try:
        found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"Can't find data files in {folder}: {error}") from error
    splits = {str(split): readable(files) for split, files in found.items()}
    every = readable(resolve_pattern("**", base))
    if len(set(map(_format, every))) != 1 or set(every) != set().union(*splits.values()):
        raise UserError(
            f"{folder} must hold shards of one format, with a split's name in all or in none of them. "
            f"Name its files with a pattern, such as '{folder}/*.jsonl'."
        )
    return splits


def _records_in(name: str, rows: Any, has_pictures: ColumnTest | None, is_downloaded: bool) -> Iterator[Any]:
    """Yields the records of a list, a Dataset or a stream."""
    try:
        features = getattr(rows, "features", None) or {}
        columns = [key for key in features if has_pictures and has_pictures(key) and "Image(" in repr(features[key])]
        # To decode an image in a message, `datasets` would open whichever file the row names.
        in_messages = is_downloaded and has_pictures and any(map(_NESTED_IMAGE.search, map(repr, features.values())))
        if (columns or in_messages) and not getattr(rows, "format", {}).get("type"):
            stream = rows.to_iterable_dataset() if hasattr(rows, "num_rows") else rows
            yield from (_with_pictures_aside(record, columns) for record in stream.decode(False))
        elif hasattr(rows, "num_rows"):  # A Dataset converts a batch many times as fast as its rows one by one.
            for batch in rows.iter(batch_size=1024):
                names = list(batch)
                yield from (dict(zip(names, values, strict=True)) for values in zip(*batch.values(), strict=True))
        else:
            yield from (dict(row) if isinstance(row, Mapping) else row for row in rows)
    except Exception as error:
        raise UserError(f"Can't read {name}: {error}") from error


def _with_pictures_aside(record: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    return record | {column: set_aside(record[column]) for column in columns}


def read_tables(
    source: DataSource,
    subset: str | None = None,
    split: str | None = None,
    default_split: str = "train",
    limit: int | None = None,
    has_pictures: ColumnTest | None = None,
) -> Iterator[Table]:
    """Yields a table for each file of a source, with at most `limit` rows in all.

    With no `split`, it reads a data set's only split, or else `default_split`. The files in a column that
    `has_pictures` are kept out of memory.
    """
    name, downloads = describe(source), _downloads_of(source)
    if has_splits(source):
        with terminal.progress(lambda: f"Loading {name}"):
            splits = _load_splits(source, subset, streaming=bool(limit)) if isinstance(source, str) else source
        split = split or (next(iter(splits)) if len(splits) == 1 else default_split)
        if split not in splits:
            raise UserError(f"{name} has no split '{split}'. {suggest(split, splits)}")
        name, source = f"{name} ({split})", splits[split]
    if not isinstance(source, str | _Shards):
        yield table_of(name, source, limit, has_pictures, downloads)
        return
    for path in _matching_files(source) if isinstance(source, str) else source:
        yield (table := Table(str(path), islice(_read_file(path, has_pictures), limit), downloads))
        if limit and not (limit := limit - len(table.records)):
            return


def read_rows(source: DataSource, subset: str | None = None, split: str | None = None) -> Iterator[Row]:
    return chain.from_iterable(read_tables(source, subset, split))


def table_of(
    name: str,
    rows: Any,
    limit: int | None = None,
    has_pictures: ColumnTest | None = None,
    downloads: Sequence[Path] = (),
) -> Table:
    """Returns a table of the rows of a list, a Dataset or a stream."""
    records = _records_in(name, rows, has_pictures, is_downloaded=bool(downloads))
    return Table(name, enumerate(islice(records, limit), start=1), downloads)


def describe(source: DataSource) -> str:
    """Returns a source's name, for messages and for a run's stored config."""
    if isinstance(source, str):
        return source
    count = sum(map(len, source.values())) if isinstance(source, Mapping) else len(source)
    return f"<{count} rows in memory>"


def has_splits(source: DataSource) -> bool:
    """Returns whether a source is a Hub name, a DatasetDict, or a folder."""
    if not isinstance(source, str):
        return isinstance(source, Mapping)
    path = Path(source).expanduser()
    if path.exists():
        return path.is_dir()
    return bool(_HUB_NAME.fullmatch(source)) and _format(path) not in _READERS


def _matching_files(source: str) -> list[Path]:
    if source.startswith(FILES_PREFIX):
        return download(source)
    path = Path(source).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches and source.endswith(" in memory>"):
        raise UserError(f"This job's data, {source}, came from Python. Pass it again.")
    if not matches:
        raise UserError(f"No file matches {source}. A data set on the Hub is written as owner/name.")
    return matches


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, has_pictures: ColumnTest | None) -> Numbered:
    if _format(path) not in _READERS:
        raise UserError(f"Can't tell the format of {path}. Save it as one of: {', '.join(_READERS)}.")
    try:
        read = _READERS[_format(path)]
        yield from _read_parquet(path, has_pictures) if read is _read_parquet else read(path)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise UserError(f"Can't read {path}: {error}") from error


def _read_lines(path: Path) -> list[str]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
        content = stream.read(MAX_TEXT_BYTES + 1) if path.stat().st_size <= MAX_TEXT_BYTES else None
    if content is None or len(content) > MAX_TEXT_BYTES:
        raise UserError(f"{path} holds over {MAX_TEXT_BYTES // 2**20} MiB of text. Split it, or save it as Parquet.")
    # Each of several joined files may have a byte-order mark.
    lines = content.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n").splitlines()
    try:
        return list(map(bytes.decode, lines))
    except UnicodeDecodeError as error:
        number = lines.index(error.object) + 1
        raise UserError(f"{path}, line {number}: the text is not UTF-8. Save it as UTF-8.") from error


def _read_json(path: Path) -> Numbered:
    """Reads JSON lines or one JSON value, whatever the suffix: `Dataset.to_json` writes lines to a .json file."""
    lines = _read_lines(path)
    first = _first_text(lines)
    if first.startswith("[") or first == "{" or (first and len(lines) == 1):
        yield from enumerate(_rows_in(_parse_json("\n".join(lines), path, first_line=1)), start=1)
        return
    for number, line in enumerate(lines, start=1):
        try:  # Most lines are one bare object, which needs none of the decoder's searches for white space.
            value, end = _DECODER.raw_decode(line)
        except ValueError:
            end = None
        if end == len(line):
            yield number, value
        elif line.strip():
            yield number, _parse_json(line.rstrip(), path, number)


def _rows_in(value: Any) -> list[Any]:
    """Returns the rows of a JSON list, or of the table that pandas writes, which has each column's cells by index."""
    if isinstance(value, dict) and all(isinstance(cells, dict) for cells in value.values()):
        indices = dict.fromkeys(chain.from_iterable(value.values()))
        if all(map(str.isdecimal, indices)):
            return [{name: cells.get(index) for name, cells in value.items()} for index in indices]
    return value if isinstance(value, list) else [value]


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: broken JSON ({error.msg}). "
            "The file must hold one object on each line, or one list of objects."
        ) from error


def _read_table(path: Path) -> Numbered:
    lines = _read_sheet(path) if _format(path) == ".xlsx" else _read_cells(path)
    records = ((number, cells) for number, cells in enumerate(lines, start=1) if any(map(str.strip, cells)))
    header_row, header = next(records, (0, []))
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}, row {header_row}: the header names {repeated[0]!r} more than once.")
    for number, cells in records:
        if len(cells) != len(names):
            raise UserError(
                f"{path}, row {number} has {len(cells)} cells, but the header (row {header_row}) has "
                f"{len(names)}. Remove any title or note around the table, and put quotes around a cell "
                "that holds the separator."
            )
        if cells != header:  # Concatenated files repeat the header.
            yield number, {name: cell for name, cell in zip(names, cells, strict=True) if name}


def _read_cells(path: Path) -> Iterator[list[str]]:
    lines = _read_lines(path)
    header = _first_text(lines)
    separator = "\t" if _format(path) == ".tsv" else max(",;\t", key=header.count)
    is_padded = f"{separator} " in header
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=is_padded, strict=True)
    csv.field_size_limit(MAX_TEXT_BYTES)
    # Plain TSV has no quoting, so there a quote that spans lines may be two stray ones, with rows between them.
    tabs = {line.count("\t") for line in lines if line} if separator == "\t" else set()
    has_whole_lines = len(tabs) == 1 and tabs != {0}
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if has_whole_lines and reader.line_num > number:
                raise UserError(
                    f"{path}, row {number}: a quote joins lines that each look like a row. If it is only text, "
                    'put its cell in quotes and double it, as in """What is". Or else save the file as CSV.'
                )
            yield [SemicolonCell(cell) if "," in cell else cell for cell in cells] if separator == ";" else cells
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: a quote is misplaced or never closed ({error}).") from error


def _read_sheet(path: Path) -> Iterator[list[str]]:
    import openpyxl

    try:
        sheet, *others = openpyxl.load_workbook(path, data_only=True).worksheets
    except Exception as error:  # The library raises several unrelated types.
        raise UserError(f"Can't read {path}: {error}") from error
    if any(other.max_row > 1 for other in others):
        logger.warning("%s has several sheets. Only the first, '%s', is read.", path, sheet.title)
    for cells in sheet.iter_rows():
        values = [None if cell.data_type == "e" else cell.value for cell in cells]  # An error, such as #DIV/0!.
        yield ["" if value is None else as_text(value).removesuffix(" 00:00:00") for value in values]


def _first_text(lines: list[str]) -> str:
    return next(filter(None, map(str.strip, lines)), "")


def _read_parquet(path: Path, has_pictures: ColumnTest | None = None) -> Numbered:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:  # Or it holds a whole row group.
        columns = list(filter(has_pictures, file.schema_arrow.names)) if has_pictures else []
        batches = file.iter_batches(batch_size=16 if columns else 1024)
        records = (record for batch in batches for record in batch.to_pylist())
        yield from enumerate((_with_pictures_aside(each, columns) for each in records) if columns else records, start=1)


_READERS: dict[str, Callable[[Path], Numbered]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".xlsx": _read_table,
    ".parquet": _read_parquet,
}
