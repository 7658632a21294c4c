"""What a model of transformers needs beyond other modules. Nothing here imports that package."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch


class _Never:
    """A probability of 0, with which a random tensor is compared without reading it."""

    def __gt__(self, _: object) -> bool:
        return False


@contextmanager
def exportable(module: torch.nn.Module) -> Iterator[None]:
    """Turns off, for a while, two defaults that export cannot follow and that change no result.

    A decoder also returns its keys and values in an object. In training, `torch.rand([]) < layerdrop` decides
    whether to skip a layer, even where that is 0.
    """
    models = _models(module)
    configs = [vars(model.config) for model in models]
    parts = [vars(part) for model in models for part in model.modules() if part.training]
    changes: list[tuple[dict[str, object], str, object]] = []
    changes += [(own, "use_cache", False) for own in configs if own.get("use_cache")]
    changes += [(own, "layerdrop", _Never()) for own in configs + parts if own.get("layerdrop") == 0]
    before = [(own, name, own[name]) for own, name, _ in changes]
    try:
        for own, name, value in changes:
            own[name] = value
        yield
    finally:
        for own, name, value in before:
            own[name] = value


def rebuilt_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The values of buffers on the meta device that no checkpoint holds, such as rotary frequencies.

    transformers works those out from the config when it loads a model, and is asked to do so here.
    """
    found: dict[str, torch.Tensor] = {}
    owners: dict[str, torch.nn.Module] = {}
    models = set(_models(module))
    for path, part in module.named_modules():
        if owner := (part if part in models else owners.get(path.rpartition(".")[0])) or None:
            owners[path] = owner
        names = [name for name, x in part.named_buffers(recurse=False) if x.is_meta]
        names = [name for name in names if name in part._non_persistent_buffers_set]
        if names and owner:
            found |= {f"{path}.{name}".lstrip("."): x for name, x in _initialized(part, names, owner).items()}
    return found


def _models(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [
        each for each in module.modules() if any(c.__name__ == "PreTrainedModel" for c in type(each).__mro__)
    ]


def _initialized(part: torch.nn.Module, names: list[str], owner: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of the buffers that `owner` overwrites when it initialises a copy of `part`."""
    copy = deepcopy(part)
    for name in names:
        setattr(copy, name, torch.zeros_like(getattr(part, name), device="cpu"))
    versions = {name: (getattr(copy, name), getattr(copy, name)._version) for name in names}
    with torch.no_grad(), torch.device("cpu"):
        owner._init_weights(copy)
    now = {name: getattr(copy, name) for name in names}
    return {
        name: x for name, x in now.items() if x is not versions[name][0] or x._version != versions[name][1]
    }
