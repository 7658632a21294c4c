"""Writes a `Hardware` as the TOML file that `Hardware.load` reads."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np

from .hardware import Hardware


def hardware_toml(hardware: Hardware, remarks: Iterable[str] = ()) -> str:
    """Every key is written, so the file keeps its meaning if a preset changes. `remarks` become comments."""
    keys = {key: value for key, value in asdict(hardware).items() if value is not None}
    lines = [f"# {_quoted(remark)[1:-1]}" for remark in remarks]
    lines += [f"{key} = {_value(value)}" for key, value in keys.items() if not isinstance(value, Mapping)]
    for key, table in keys.items():
        if isinstance(table, Mapping):
            lines += ["", f"[{key}]", *(f"{_quoted(name)} = {_value(rate)}" for name, rate in table.items())]
    return "\n".join(lines) + "\n"


def _value(value: object) -> str:
    if isinstance(value, float) and value >= 1e6:
        return np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    return _quoted(value) if isinstance(value, str) else json.dumps(value)


def _quoted(text: str) -> str:
    """A lone surrogate, as in a file name that is not UTF-8, has no escape in TOML."""
    escaped = (
        char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}"
        for char in text.encode(errors="replace").decode()
    )
    return f'"{"".join(escaped)}"'
