"""Finds a row's pictures, in its columns and its content parts, and puts their tags in its prompt."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkwise.core.pictures import MAX_BYTES, Picture, inline_picture, source_in
from forkwise.core.types import Prompt, as_messages
from forkwise.data.tables import LISTS, Values, folded, unpacked

PICTURES = re.compile(r"(?:decoded_)?(?:image|img|picture|photo)s?[ _]?(?:\d*|(url|uri|link|path|file|bytes|base64)s?)")
"""The names of the columns that hold pictures."""
SLOT = "<image>"
"""How verl's and LLaVA's data sets mark a picture's place in the text."""

_PICTURE = re.compile(r"(?i)data:image|https?://|\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|avif)\b|^[a-z\d+/=]{80,}$")
_FETCH_SECONDS = 30


def is_picture(column: str, cell: Any) -> bool:
    """Tells a picture from a flag, and from other text in a column called `image`, such as a container's name."""
    if isinstance(cell, LISTS):
        return any(is_picture(column, each) for each in cell)
    if isinstance(cell, str):
        match = PICTURES.fullmatch(folded(column))
        return bool(cell.strip("[] ") if match and match[1] else _PICTURE.search(cell))
    return cell is not None and cell is not False


def set_aside(cell: Any) -> Any:
    """Returns a cell with a Picture in place of each file's bytes, which go to a temporary file."""
    if isinstance(cell, list):
        return list(map(set_aside, cell))
    return Picture.of(source).keep() if isinstance(source := source_in(cell), bytes) else cell


class RowPictures:
    """The pictures of one row. Each method raises a ValueError with the reason if the row is unusable."""

    def __init__(self, cells: Values, folder: Path, downloads: Sequence[Path], may_fetch: bool) -> None:
        """`cells` are those of the picture columns. A relative path starts from `folder`. See `Table.downloads`."""
        self._folder, self._downloads, self._may_fetch = folder, downloads, may_fetch
        self._are_empty = bool(cells) and all(map(_is_empty, cells.values()))
        self._waiting = list(self._in_columns(cells))
        self._in_parts: list[Picture] = []
        self._has_slots = False

    def for_part(self, part: Any) -> Picture:
        """Returns a content part's own picture, or else the next one from the columns."""
        if source_in(part) is not None:
            self._in_parts.append(self._load(part))
            return self._in_parts[-1]
        if not self._waiting:
            raise ValueError("its messages have more image parts than it has images")
        self._has_slots = True
        return self._waiting.pop(0)

    def placed_in(self, prompt: Prompt) -> Prompt:
        """Puts the pictures that no part took at each `<image>`, or else before the first user message's text."""
        pictures = [each for each in self._waiting if each not in self._in_parts]
        if not pictures and not self._are_empty:
            return prompt
        messages = as_messages(prompt)
        slots = sum(each["content"].count(SLOT) for each in messages if each["role"] != "assistant")
        if slots != len(pictures) and (slots or self._has_slots):
            raise ValueError(f"it has {len(pictures)} images for {slots} places in its prompt")
        tags, placed = iter(each.tag for each in pictures), []
        for message in messages:
            content = message["content"]
            if slots and message["role"] != "assistant":
                content = re.sub(SLOT, lambda _: next(tags), content)
            elif message["role"] == "user":
                content = "".join(tags) + content
            placed.append(message | {"content": content})
        if next(tags, None):
            raise ValueError("it has an image, and no user message to put it in")
        return placed[0]["content"] if isinstance(prompt, str) else placed

    def _in_columns(self, cells: Values) -> Iterator[Picture]:
        """Beside an image itself, a path or an address only says where it came from. So does an address by a path."""
        columns = []
        for name, cell in cells.items():
            if is_picture(name, cell) or (isinstance(cell, str) and os.path.isfile(self._folder / cell)):  # noqa: PTH113
                cell = unpacked(cell) if isinstance(cell, str) else cell
                columns.append((name, list(cell) if isinstance(cell, LISTS) else [cell]))
        nearest = min((_distance(items[0]) for _, items in columns), default=0)
        seen: list[list[Picture]] = []
        for name, items in columns:
            is_numbered = name[-1].isdigit()
            if is_numbered or _distance(items[0]) == nearest:
                pictures = list(map(self._load, items))
                yield from pictures if is_numbered or pictures not in seen else ()
                seen.append(pictures)

    def _load(self, value: Any) -> Picture:
        source = source_in(value)
        if not _distance(source):
            return inline_picture(source).keep()
        name = os.fspath(source)
        path = None if _is_address(name) else (self._folder / Path(name.removeprefix("file://")).expanduser())
        try:
            picture = inline_picture(self._read(path) if path else self._fetch(name))
        except (OSError, ValueError) as error:
            raise ValueError(f"{str(path or name)[:200]}: {getattr(error, 'strerror', None) or error}") from error
        return picture.keep(path and path.absolute())

    def _read(self, path: Path) -> bytes:
        folder = Path(os.path.realpath(path.parent))  # In the Hub's cache, the file itself is a link.
        if self._downloads and not any(map(folder.is_relative_to, self._downloads)):
            raise ValueError(
                "a data set from the Hub may name only its own files. If you trust it, save its rows in a local file"
            )
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("there is no such image")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_BYTES + 1))

    def _fetch(self, address: str) -> bytes:
        if not self._may_fetch:
            raise ValueError("an image on the web is fetched only with data.fetch_images=true")
        import httpx

        data = bytearray()
        try:
            with httpx.stream("GET", address, timeout=_FETCH_SECONDS, follow_redirects=True) as response:
                if not response.is_success:
                    raise ValueError(f"its server answered with status {response.status_code}")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > MAX_BYTES:
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ValueError(f"it can't be fetched: {error}") from error
        return bytes(data)


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, LISTS) and not len(cell))


def _is_address(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def _distance(value: Any) -> int:
    """Returns 0 for an image itself, 1 for a path, and 2 for a web address."""
    source = source_in(value) if isinstance(value, Mapping) else value
    if isinstance(source, os.PathLike):
        return 1
    if not isinstance(source, str) or source.startswith("data:") or (len(source) >= 80 and "." not in source):
        return 0
    return 2 if _is_address(source) else 1
