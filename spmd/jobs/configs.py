"""Finds a Hugging Face config, and reads its architecture or says what about it is not modelled."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from glob import glob
from pathlib import Path

from spmd.mesh.errors import SpmdError
from spmd.mesh.files import read_json

from .architecture import Architecture
from .config_defaults import ALIASES, DEFAULTS
from .config_values import Config
from .families import FAMILIES

_UNMODELLED = {
    "add_cross_attention": "cross attention",
    "is_encoder_decoder": "an encoder",
    "use_bidirectional_attention": "attention that is not causal",
    "pruned_heads": "pruned heads",
    "per_layer_config": "sizes that differ by layer",
}
_SIZE_ENDINGS = ("_size", "_layers", "_heads", "_experts", "n_embd", "n_layer", "n_head")
_KNOWN = set[str]().union(*DEFAULTS.values(), *ALIASES.values())
_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SUFFIXES = (".json", ".jsonl", ".toml", ".yaml", ".gz")


def read_config(model: object) -> dict[str, object]:
    """A config's keys, from a dict, a transformers config, a config.json, its folder, or a hub name."""
    if hasattr(model, "to_dict"):
        model = model.to_dict()
    if isinstance(model, Mapping):
        return dict(model)
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise SpmdError(
            f"model must be a config as a dict, a config.json, its folder or a hub name, not {model!r:.60}"
        )
    path = _locate(model)
    values = read_json(path)
    if not isinstance(values, dict):
        raise SpmdError(f"{path} should hold a JSON object, as a model's config.json does")
    return values


def read_architecture(model: object) -> Architecture:
    """The architecture of anything that `read_config` takes. Of a multimodal model, the text model."""
    whole = Config(read_config(model))
    config = _text_model(whole)
    family = config.values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SpmdError(_unknown_family(whole.values.get("model_type"), family))
    _refuse_unmodelled(whole)
    _refuse_unmodelled(config)
    renamed = {
        key: config.values[alias] for alias, key in ALIASES.get(family, {}).items() if config.has(alias)
    }
    _refuse_misspelt(Config(renamed).over(config.values), family)
    architecture = FAMILIES[family](Config(renamed).over(config.values).over(DEFAULTS[family]))
    if architecture.rotary_size % 2:
        raise SpmdError(
            f"the config rotates {architecture.rotary_size} numbers of a head, but they turn in pairs"
        )
    return architecture


def _text_model(config: Config) -> Config:
    if config.values.get("model_type") == "gemma3":
        text = config.section("text_config") if config.has("text_config") else config
        return Config({"model_type": "gemma3_text"}).over(text.values)
    return config.section("text_config") if config.has("text_config") else config


def _unknown_family(outer: object, inner: object) -> str:
    known = ", ".join(name.removesuffix("_text") for name in FAMILIES)
    if outer is None and inner is None:
        return f"the config has no model_type; give one of {known}"
    text = "" if inner in (outer, None) else f", with the text model {inner!r:.60},"
    return f"model_type {outer!r:.60}{text} is not modelled; these are: {known}"


def _refuse_unmodelled(config: Config) -> None:
    for key, meaning in _UNMODELLED.items():
        if config.values.get(key):
            raise SpmdError(f"the config's {key} asks for {meaning}, which is not modelled")
    if config.size("moe_layer_freq", 1) != 1:
        raise SpmdError("the config's moe_layer_freq is not modelled, unless it is 1")
    # DeepSeek-V3 is published with fp8 weights. That is how its files store them, and changes no shape.
    quantization = config.section("quantization_config").values
    if quantization and quantization.get("quant_method") != "fp8":
        raise SpmdError(
            "the config's quantization_config packs the weights, which is not modelled; "
            "leave it out to train the model unquantized"
        )


def _refuse_misspelt(config: Config, family: str) -> None:
    """A size that is missing has its default, unless another key looks meant for it."""
    missing = [key for key in DEFAULTS[family] if key.endswith(_SIZE_ENDINGS) and key not in config.values]
    for key in [key for key, value in config.values.items() if type(value) is int and key not in _KNOWN]:
        if meant := get_close_matches(str(key), missing, n=1, cutoff=0.72):
            raise SpmdError(
                f"the config has {key!r:.60}, which is not read, and no {meant[0]}, which would then be "
                f"{family}'s default; give {meant[0]}"
            )


def _locate(model: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path / "config.json"
    if os.path.exists(path):
        return path
    if isinstance(model, str) and _HUB_NAME.fullmatch(model) and not model.lower().endswith(_SUFFIXES):
        return _download(model)
    raise SpmdError(_not_here(path))


def _not_here(path: Path) -> str:
    near = get_close_matches(path.name, glob("*", root_dir=path.parent), n=1, cutoff=0.75)
    return f"there is no file or folder {path}." + (f" Did you mean {path.parent / near[0]}?" if near else "")


def _download(name: str) -> Path:
    """The name may as well be a mistyped path, so every refusal says that first."""
    neither = f"{_not_here(Path(name))} As a name on the Hugging Face hub,"
    try:
        import huggingface_hub as hub
        from huggingface_hub import errors
    except ImportError:
        raise SpmdError(f"{neither} it needs: pip install 'spmd-sim[hub]'") from None
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        cause = "it is gated: accept its licence there, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is unknown, or private"
    except errors.LocalEntryNotFoundError:
        cause = "it is not in the cache, and the hub did not answer"
    except errors.EntryNotFoundError:
        cause = "it has no config.json"
    except Exception as error:  # its HTTP library's errors differ from version to version
        cause = f"it could not be fetched: {error}"
    raise SpmdError(f"{neither} {cause}")
