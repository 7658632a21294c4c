"""A Hugging Face config's values, each checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NoReturn, TypeVar

from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.words import int_if_whole

Meaning = TypeVar("Meaning")

MAX_SIZE = 2**31


@dataclass(frozen=True)
class Config:
    """A key that is missing reads as null, so lay the values over their family's defaults first."""

    values: Mapping[str, object]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, if_null: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = int_if_whole(self.values[key]) if self.has(key) else if_null
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            self.refuse(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.has(key) else None

    def number(self, key: str, if_null: float | None = None, *, most: float = 1e30) -> float:
        value = self.values[key] if self.has(key) else if_null
        if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= most:
            self.refuse(key, f"a number from 0 to {most:g}")
        return float(value)

    def fraction(self, key: str, if_null: float = 0.0) -> float:
        return self.number(key, if_null, most=1)

    def switch(self, key: str) -> bool:
        if self.values.get(key) not in (True, False, None):
            self.refuse(key, "true or false")
        return bool(self.values.get(key))

    def choice(self, key: str, meanings: Mapping[str, Meaning]) -> Meaning:
        value = self.values.get(key)
        if not isinstance(value, str) or value not in meanings:
            raise SpmdError(f"the config's {key} {value!r:.60} is not modelled. {suggest(value, meanings)}")
        return meanings[value]

    def entries(self, key: str) -> list["Config"]:
        """A list, as one config for each entry, which has it under `key`."""
        value = self.values[key] if self.has(key) else []
        if not isinstance(value, list | tuple):
            self.refuse(key, "a list")
        return [Config({key: entry}) for entry in value]

    def section(self, key: str) -> "Config":
        value = self.values[key] if self.has(key) else {}
        if not isinstance(value, Mapping):
            self.refuse(key, "a JSON object")
        return Config(value)

    def over(self, defaults: Mapping[str, object]) -> "Config":
        return Config({**defaults, **self.values})

    def require_multiple(self, key: str, size: int, of_key: str, of_size: int) -> None:
        if size % of_size:
            raise SpmdError(f"the config's {key} of {size} is not a multiple of its {of_key} of {of_size}")

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"{self.values[key]!r:.60}" if self.has(key) else "null"
        raise SpmdError(f"the config's {key} must be {expected}, not {found}")
