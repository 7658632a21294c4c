"""A decoder's sizes and switches, in one vocabulary for every model family."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]
Norm: TypeAlias = Literal["layer", "rms", "rms_plus_one"]
"""LayerNorm with a bias; RMSNorm; and Gemma's RMSNorm, which scales by one plus its weight."""


@dataclass(frozen=True)
class Layer:
    """What may differ from one layer to the next."""

    window: int | None = None
    """A token attends to this many tokens, itself included. None is all that came before."""
    rope_theta: float | None = 10_000.0
    """The base of the rotary frequencies. None where positions are learned."""
    routed: bool = False
    """Whether experts take the place of the dense MLP."""


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs without biases."""

    count: int
    per_token: int
    width: int
    shared: int = 0
    """Every token also passes through one MLP of `shared * width`."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True
    """Whether the scores of a token's experts are divided by their sum."""
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    """A token chooses among the experts of this many groups: those whose two best scores add up highest."""


@dataclass(frozen=True)
class LatentAttention:
    """Queries, keys and values come from narrow, normalized projections. All heads share the rotary key."""

    query_rank: int | None
    """None projects the queries in one step."""
    kv_rank: int


@dataclass(frozen=True)
class Dropout:
    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder-only transformer, which normalizes before attention, before the MLP and before the head."""

    model_type: str
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    learned_positions: int = 0
    """The rows of the table of positions, if there is one."""

    heads: int
    kv_heads: int
    head_size: int
    """Of a query and a key."""
    value_size: int
    rotary_size: int
    """How much of a head is rotated: its start, or under latent attention its end."""
    attention_scale: float
    qk_norm: bool = False
    """Whether each head of the queries and the keys is normalized, with one weight for all heads."""
    latent: LatentAttention | None = None

    mlp_width: int
    gated: bool = True
    activation: Activation = "silu"
    experts: Experts | None = None

    norm: Norm = "rms"
    norm_epsilon: float = 1e-6
    post_norms: bool = False
    """Whether the results of attention and of the MLP are normalized too, before they join the residual."""

    qkv_bias: bool = False
    """Under latent attention, only the projections down to the ranks have it."""
    output_bias: bool = False
    mlp_bias: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None
    """A soft cap turns `x` into `cap * tanh(x / cap)`."""
    dropout: Dropout = Dropout()

    @property
    def parameters(self) -> int:
        """How many numbers are trained. A tied embedding counts once."""
        tables = self.vocabulary * (1 if self.tied_embeddings else 2) + self.learned_positions
        layers = sum(self.layer_parameters(layer) for layer in self.layers)
        return tables * self.hidden + layers + self._norm_parameters

    @property
    def active_parameters(self) -> int:
        """The parameters, without the experts that a token is not sent to."""
        if self.experts is None:
            return self.parameters
        idle = (self.experts.count - self.experts.per_token) * sum(layer.routed for layer in self.layers)
        return self.parameters - idle * self.expert_parameters

    @property
    def expert_parameters(self) -> int:
        """Those of one expert."""
        return 3 * self.hidden * self.experts.width if self.experts else 0

    def layer_parameters(self, layer: Layer) -> int:
        norms = (4 if self.post_norms else 2) * self._norm_parameters
        return norms + self._attention_parameters + self._mlp_parameters(layer)

    @property
    def _norm_parameters(self) -> int:
        return self.hidden * (2 if self.norm == "layer" else 1)

    @property
    def _attention_parameters(self) -> int:
        queries, inputs = self.heads * self.head_size, self.hidden + self.qkv_bias
        output = (self.heads * self.value_size + self.output_bias) * self.hidden
        if self.latent is None:
            norms = 2 * self.head_size * self.qk_norm
            return inputs * (queries + self.kv_heads * (self.head_size + self.value_size)) + norms + output
        query_rank, kv_rank = self.latent.query_rank, self.latent.kv_rank
        query = self.hidden * queries if query_rank is None else query_rank * (inputs + 1 + queries)
        expanded = self.heads * (self.head_size - self.rotary_size + self.value_size)
        return query + kv_rank * (inputs + 1 + expanded) + inputs * self.rotary_size + output

    def _mlp_parameters(self, layer: Layer) -> int:
        if layer.routed and self.experts:
            router = self.experts.count * self.hidden
            return router + (self.experts.count + self.experts.shared) * self.expert_parameters
        up = (self.hidden + self.mlp_bias) * self.mlp_width * (2 if self.gated else 1)
        return up + (self.mlp_width + self.mlp_bias) * self.hidden
