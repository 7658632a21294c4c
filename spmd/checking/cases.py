"""Reads case files: one question to a sharding rule on each line, in JSON. docs/cli.md has the format."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.files import PathLike
from spmd.mesh.json_lines import BadLine, read_records
from spmd.mesh.process_mesh import ProcessMesh, is_integer
from spmd.mesh.spec import TensorSpec
from spmd.mesh.words import int_if_whole
from spmd.rules.declaration import RESERVED, Attrs

Specs: TypeAlias = list[TensorSpec | None]
Field = TypeVar("Field")

_KEYS = ("op", "direction", "mesh", "inputs", "outputs", "attrs", "expect", "refused")
_TENSOR_KEYS = ("shape", "dtype", "dims_mapping", "partial")


@dataclass(frozen=True)
class Case:
    """One line. Its form has been checked; `inputs` and `outputs` refuse a layout that cannot exist."""

    line: int
    op: str
    mesh: ProcessMesh
    attrs: Attrs
    reverse: bool
    refused: bool
    """The case asks for an error."""
    record: dict[str, object]
    """The line as it was written, with `expect` and any other keys."""

    @property
    def inputs(self) -> Specs:
        return self._specs("inputs")

    @property
    def outputs(self) -> Specs:
        """The given outputs of a reverse case."""
        return self._specs("outputs")

    def _specs(self, key: str) -> Specs:
        specs = []
        for index, entry in enumerate(_field(self.record, key, list, "a list of tensors", [])):
            try:
                specs.append(None if entry is None else _spec(entry, self.mesh))
            except SpmdError as error:
                raise SpmdError(f"{key}[{index}]: {error}") from None
        return specs


class CaseFile(NamedTuple):
    path: str
    cases: list[Case]
    bad_lines: list[BadLine]


def read_cases(path: PathLike) -> CaseFile:
    """The cases of a file of JSON lines or of one JSON array, and the lines that are not cases."""
    return CaseFile(str(path), *read_records(path, read_case, "cases", "op"))


def read_case(record: object, line: int = 1) -> Case:
    if not isinstance(record, dict):
        raise SpmdError(f'a case is an object with "op", "mesh" and "inputs", not {record!r:.40}')
    _refuse_misspelt(record, _KEYS)
    direction = _field(record, "direction", str, '"forward" or "reverse"', "forward").strip().lower()
    if direction not in ("forward", "reverse"):
        raise SpmdError(f'"direction" must be "forward" or "reverse", not {direction!r:.40}')
    op = _field(record, "op", str, "an op's name").strip()
    mesh = _mesh(_whole(_field(record, "mesh", object, 'sizes, as in [2, 4] or "dp=2,tp=4"')))
    for key in ["inputs", "outputs"] if direction == "reverse" else ["inputs"]:
        for index, entry in enumerate(_field(record, key, list, "a list of tensors")):
            _check_tensor(entry, f"{key}[{index}]")
    attrs = _field(record, "attrs", dict, "an object", {})
    if reserved := [name for name in attrs if name in RESERVED]:
        raise SpmdError(f"{reserved[0]} is not an attribute, but an option of the command; leave it out")
    refused = _field(record, "refused", bool, "true or false", False)
    return Case(line, op, mesh, attrs, direction == "reverse", refused, record)


def with_layout(spec: TensorSpec, entry: object) -> TensorSpec:
    """`spec`, laid out by an object with `dims_mapping` and `partial`, such as an entry of `expect`."""
    if not isinstance(entry, dict):
        raise SpmdError(f'a layout is an object with "dims_mapping" and "partial", not {entry!r:.40}')
    _refuse_misspelt(entry, _TENSOR_KEYS)
    return _spec(entry | {"shape": spec.shape, "dtype": spec.dtype}, spec.process_mesh)


def _field(
    record: dict[str, object], key: str, kind: type[Field], wanted: str, default: Field | None = None
) -> Field:
    value = default if record.get(key) is None else record[key]
    if value is None:
        raise SpmdError(f'"{key}" is missing; it must be {wanted}')
    if not isinstance(value, kind):
        raise SpmdError(f'"{key}" must be {wanted}, not {value!r:.40}')
    return value


def _refuse_misspelt(record: dict[str, object], known: tuple[str, ...]) -> None:
    """Other keys are notes, unless one looks like a known key that is absent."""
    for key in record:
        if key not in known and (meant := _resembled(key, known)) and meant not in record:
            raise SpmdError(f"the key {key!r} is not known. {suggest(meant, known)}")


@lru_cache(maxsize=256)
def _resembled(key: str, known: tuple[str, ...]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(key.strip().lower(), known, n=1, cutoff=0.75)), None)


def _check_tensor(entry: object, name: str) -> None:
    try:
        if isinstance(entry, dict):
            _refuse_misspelt(entry, _TENSOR_KEYS)
            _field(entry, "shape", list, "a list of sizes")
        elif not isinstance(entry, str | None):
            raise SpmdError(f'a tensor is an object with "shape", a spec\'s text or null, not {entry!r:.40}')
    except SpmdError as error:
        raise SpmdError(f"{name}: {error}") from None


def _whole(value: object, depth: int = 2) -> Any:
    """Sizes and dims as integers, where an exporter wrote 4.0."""
    if isinstance(value, list) and depth:
        return [_whole(item, depth - 1) for item in value]
    return int_if_whole(value)


def _mesh(written: object) -> ProcessMesh:
    if isinstance(written, list):
        if not written or not all(map(is_integer, written)):
            raise SpmdError(f'"mesh" must list the size of each dim, as in [2, 4], not {written!r:.40}')
        written = "x".join(map(str, written))
    return _read_mesh(str(written))


_read_mesh = lru_cache(maxsize=64)(ProcessMesh.parse)


def _spec(entry: str | dict[str, Any], mesh: ProcessMesh) -> TensorSpec:
    if isinstance(entry, str):
        return TensorSpec.parse(entry, mesh)
    layout = {key: _whole(entry.get(key)) for key in ("dims_mapping", "partial")}
    return TensorSpec(_whole(entry["shape"]), mesh, dtype=entry.get("dtype", "float32"), **layout)
