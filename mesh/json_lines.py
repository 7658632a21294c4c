"""Reads files that hold a record on each line, in JSON. A bad line loses no other."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from .errors import SpmdError
from .files import PathLike, json_fault, read_text

Record = TypeVar("Record")

_BLANK = r"(?:[\s\ufeff]|(?:#|//).*+)"
_GAP = re.compile(rf"(?:{_BLANK}|,)*+")


class BadLine(NamedTuple):
    line: int
    reason: str


def read_records(
    path: PathLike, read: Callable[[object, int], Record], name: str, key: str
) -> tuple[list[Record], list[BadLine]]:
    """What `read` makes of each value and its line, and what it refuses. One JSON array will do too.

    `name` is what the records are called, and `key` one that each has.
    """
    records, bad_lines = [], []
    for line, value in _values(read_text(path), key):
        try:
            if isinstance(value, Exception):
                raise SpmdError(json_fault(value))
            records.append(read(value, line))
        except SpmdError as error:
            bad_lines.append(BadLine(line, str(error)))
    if not records and not bad_lines:
        raise SpmdError(f"{path} holds no {name}; write one JSON object on each line")
    return records, bad_lines


def _values(text: str, key: str) -> Iterator[tuple[int, object]]:
    """Each top-level value with its line, or the error in its place. An array around them all is opened."""
    decoder, line, position = json.JSONDecoder(), 1, 0
    opening = re.match(rf"{_BLANK}*+\[(?={_BLANK}*+[{{\]])", text)
    unclosed = opening and not text.rstrip().endswith("]")
    if opening:
        text = opening[0][:-1] + " " + text[opening.end() :].rstrip().removesuffix("]")
    while (start := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            position = _resumption(text, start, key)
            value = _own_fault(text[start:position].rstrip(), error)
            yield line + getattr(value, "lineno", 1) - 1, value
        else:
            yield line, value
        line += text.count("\n", start, position)
    if unclosed:
        yield line, json.JSONDecodeError("Expecting the ']' that ends the array", text, len(text))


def _resumption(text: str, start: int, key: str) -> int:
    """Where to read on after a broken value: at the next line, or at the next record if they span lines."""
    end = text.find("\n", start) + 1 or len(text)
    if text[start:end].strip() != "{":
        return end
    following = re.compile(rf'^\{{|^[ \t]*\{{.*"{key}"|^[ \t]*\{{\s*"{key}"', re.MULTILINE).search(text, end)
    return following.start() if following else len(text)


def _own_fault(broken: str, error: Exception) -> Exception:
    """The fault within a broken value's own text, as the decoder may have run on into the next."""
    try:
        json.loads(broken)
    except (ValueError, RecursionError) as own:
        return own
    return error
