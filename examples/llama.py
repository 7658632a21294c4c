"""One training step of a Llama model, sized from a Hugging Face config.json.

    python examples/llama.py examples/configs/llama-3-8b.json --mesh dp=2,tp=4 --strategy fsdp_tp
    python examples/llama.py examples/configs/llama-3.1-405b.json --mesh pp=16,dp=128,tp=8 \\
        --batch 2048 --sequence 8192 --microbatches 16 --recompute --hardware h100-cluster

The model is plain numpy. It computes in bfloat16, with float32 master weights and moments. A strategy only
says how the weights and the batch lie; the planner does the rest. For other models, and for a step as a
framework runs it, see `spmd estimate`.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import rich

import spmd

Arrays = dict[str, np.ndarray]
Dim = tuple[int, str | None]
"""A size, and the mesh dim that cuts it."""


class Weights(TypedDict):
    embedding: np.ndarray
    layers: list[Arrays]
    norm: np.ndarray
    head: np.ndarray


class Program(NamedTuple):
    """For `spmd.plan(fn, *args, **keywords)`, or `spmd.search`."""

    fn: Callable[..., object]
    args: tuple[object, ...]
    keywords: dict[str, Any]


class Config(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int

    @classmethod
    def load(cls, path: str | Path) -> "Config":
        try:
            found = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise spmd.SpmdError(f"cannot read {path} as JSON: {error}") from None

        def size(name: str, default: int | None = None) -> int:
            value = found.get(name) if isinstance(found, dict) else None
            value = default if value is None else value
            if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1:
                raise spmd.SpmdError(f"{path}: {name} must be a positive integer, not {value!r}")
            return int(value)

        if isinstance(found, dict) and (others := beyond_llama(found)):
            raise spmd.SpmdError(f"{path} has {others[0]}, which is no plain Llama; use `spmd estimate`")
        vocab, hidden, wide, layers, heads = map(size, cls._fields[:5])
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        return cls(vocab, hidden, wide, layers, heads, kv_heads, head_dim)


def beyond_llama(config: dict[str, object]) -> list[str]:
    """What a config asks for that a dense Llama with full attention and no biases lacks."""
    keys = "num_local_experts", "num_experts", "n_routed_experts", "kv_lora_rank", "sliding_window"
    keys += "attention_bias", "mlp_bias", "tie_word_embeddings"
    family = config.get("model_type") or "llama"
    return [f"model_type {family!r}"] * (family not in ("llama", "mistral")) + list(filter(config.get, keys))


# The mesh dims of the batch, the sequence between blocks, the weights' hidden dim and their wide dim.
STRATEGIES: dict[str, tuple[str | None, ...]] = {
    "dp": ("dp", None, None, None),
    "tp": ("dp", None, None, "tp"),
    "tp_sp": ("dp", "tp", None, "tp"),
    "fsdp": ("dp", None, "dp", None),
    "fsdp_tp": ("dp", "tp", "dp", "tp"),
}


def rms_norm(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5) * scale


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


def attention(x: np.ndarray, w: Arrays, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    batch, sequence, _ = x.shape
    q, k, v = ((x @ w[name]).reshape(batch, sequence, -1, cos.shape[-1]) for name in "qkv")
    heads, _ = spmd.ops.flash_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, causal=True)
    return heads.reshape(batch, sequence, -1) @ w["o"]


class Model(NamedTuple):
    dtype: str
    between_blocks: Callable[[np.ndarray], np.ndarray]
    recompute: bool

    def layer(self, w: Arrays, x: np.ndarray, rotary: Arrays) -> np.ndarray:
        x = self.between_blocks(x + attention(rms_norm(x, w["norm1"]), w, **rotary))
        h = rms_norm(x, w["norm2"])
        return self.between_blocks(x + spmd.ops.swiglu(h @ w["gate"], h @ w["up"]) @ w["down"])

    def loss(self, weights: Weights, batch: Arrays, rotary: Arrays) -> np.ndarray:
        cast = partial(spmd.ops.cast, dtype=self.dtype)
        layer = spmd.checkpoint(self.layer) if self.recompute else self.layer
        x = self.between_blocks(spmd.ops.embedding(batch["tokens"], cast(weights["embedding"])))
        for w in weights["layers"]:
            x = layer({name: cast(master) for name, master in w.items()}, x, rotary)
        logits = rms_norm(x, cast(weights["norm"])) @ cast(weights["head"])
        _, losses = spmd.ops.cross_entropy_with_softmax(logits, batch["labels"])
        return losses.astype(weights["norm"].dtype).mean()

    def step(
        self, weights: Weights, moments: object, batch: Arrays, rotary: Arrays, rate: np.ndarray
    ) -> tuple[object, ...]:
        loss, gradients = spmd.value_and_grad(self.loss)(weights, batch, rotary)
        return loss, *adam(weights, gradients, moments, rate)


def adam(weight: Any, gradient: Any, moments: Any, rate: np.ndarray) -> tuple[object, object]:
    """The new weights and moments, nested as the old ones are. The bias correction is folded into `rate`."""
    if isinstance(weight, dict):
        updated = {key: adam(weight[key], gradient[key], moments[key], rate) for key in weight}
        return {key: new[0] for key, new in updated.items()}, {key: new[1] for key, new in updated.items()}
    if isinstance(weight, list):
        pairs = [adam(*layer, rate) for layer in zip(weight, gradient, moments, strict=True)]
        return [new[0] for new in pairs], [new[1] for new in pairs]
    mean = 0.9 * moments[0] + 0.1 * gradient
    square = 0.95 * moments[1] + 0.05 * gradient * gradient
    return weight - rate * mean / (np.sqrt(square) + 1e-8), (mean, square)


def training_step(
    config: Config,
    mesh: spmd.ProcessMesh,
    strategy: str | None,
    batch: int,
    sequence: int,
    dtype: str = "bfloat16",
    recompute: bool = False,
) -> Program:
    """With no strategy every layout is open."""
    master = "float64" if dtype == "float64" else "float32"
    data, between, hidden, wide = (
        name if name in mesh.dim_names else None for name in STRATEGIES.get(strategy or "", [None] * 4)
    )

    def spec(*dims: Dim, dtype: str = master) -> spmd.TensorSpec:
        shape, mapping = [size for size, _ in dims], [on for _, on in dims]
        return (
            spmd.TensorSpec(shape, mesh, dims_mapping=mapping, dtype=dtype)
            if strategy
            else spmd.TensorSpec(shape, dtype=dtype)
        )

    def model(leaf: Callable[..., object]) -> dict[str, object]:
        d, f, words = (
            (config.hidden_size, hidden),
            (config.intermediate_size, wide),
            (config.vocab_size, wide),
        )
        q, kv = (
            (heads * config.head_dim, wide)
            for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        layer = {"norm1": [d], "q": [d, q], "k": [d, kv], "v": [d, kv], "o": [q, d]}
        layer |= {"norm2": [d], "gate": [d, f], "up": [d, f], "down": [f, d]}
        layers = [{name: leaf(*dims) for name, dims in layer.items()}] * config.num_hidden_layers
        return {"embedding": leaf(words, d), "layers": layers, "norm": leaf(d), "head": leaf(d, words)}

    pin = partial(spmd.reshard, mesh=mesh, dims_mapping=[data, between, None]) if between else lambda x: x
    weights, moments = model(spec), model(lambda *dims: (spec(*dims), spec(*dims)))
    table = spec((sequence, None), (1, None), (config.head_dim, None), dtype=dtype)
    tokens = spec((batch, data), (sequence, None), dtype="int64")
    labels = spec((batch, data), (sequence, None), (1, None), dtype="int64")
    args = weights, moments, {"tokens": tokens, "labels": labels}, {"cos": table, "sin": table}, spec()
    keywords = {"mesh": mesh, "donate": {0: 1, 1: 2}, "batch_argnums": 2}
    return Program(Model(dtype, pin, recompute).step, args, keywords)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plan a Llama training step.")
    parser.add_argument("config", help="a Hugging Face config.json")
    parser.add_argument("--mesh", default="dp=2,tp=4", help="with dims named pp, dp and tp")
    parser.add_argument("--strategy", choices=STRATEGIES, default="fsdp_tp")
    parser.add_argument(
        "--search", metavar="MEMORY", help="leave the layouts open, and search within e.g. 80GB"
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sequence", type=int, default=2048)
    parser.add_argument("--hardware", default="h100")
    parser.add_argument("--recompute", action="store_true", help="keep only each layer's input")
    parser.add_argument("--regather", action="store_true", help="free each gathered weight after its use")
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--schedule", default="1f1b", help="gpipe, 1f1b, interleaved or zero_bubble")
    parser.add_argument("--chunks", type=int, default=1, help="the stages on each rank")
    options = parser.parse_args()
    try:
        config, mesh = Config.load(options.config), spmd.ProcessMesh.parse(options.mesh)
        strategy = None if options.search else options.strategy
        fn, args, keywords = training_step(
            config, mesh, strategy, options.batch, options.sequence, recompute=options.recompute
        )
        keywords |= {"microbatches": options.microbatches, "hardware": options.hardware}
        if "pp" in mesh.dim_names:
            keywords["pipeline"] = spmd.Pipeline("pp", options.schedule, options.chunks)
        if options.search:
            rich.print(spmd.search(fn, *args, memory_limit=options.search, **keywords))
        else:
            rich.print(spmd.plan(fn, *args, regather=options.regather, **keywords))
    except spmd.SpmdError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
