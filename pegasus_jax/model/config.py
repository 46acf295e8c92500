"""What a model is, and how it is computed. Imports without JAX."""

import math
from dataclasses import dataclass, fields
from typing import Literal, get_args

from pegasus_jax.errors import require, suggest
from pegasus_jax.text.ids import END_ID, PAD_ID

PositionFrequencies = Literal["transformers", "tensorflow"]
StartToken = Literal["embedding", "zero", "end"]  # The pad id's embedding, zeros, the end id's.
# One table for all; another for the logits; or one each for encoder, decoder and logits.
Embeddings = Literal["shared", "own_output", "separate"]
NormPlace = Literal["before", "after"]
Activation = Literal["relu", "gelu", "gated_gelu"]
AttentionKernel = Literal["auto", "reference", "plain", "splash", "cudnn"]
Remat = Literal["auto", "none", "save_matmuls", "save_attention", "full"]

MAX_LENGTH = 16_384
LONG_DOCUMENTS = "To read more of them, see docs/long.md."
_HIGHEST_RANK, _MOST_BUCKETS, _SHORTEST_CHUNK = 4096, 1024, 8
_MOST_CANDIDATES = 64


@dataclass(frozen=True)
class ModelConfig:
    """Everything that the weights' meaning depends on. It travels with each checkpoint."""

    vocab_size: int = 96103
    hidden_size: int = 128
    ffn_size: int = 512
    heads: int = 4
    encoder_layers: int = 2
    decoder_layers: int = 2
    attention_bias: bool = False
    logit_bias: bool = False
    position_frequencies: PositionFrequencies = "transformers"
    start_token: StartToken | int = "embedding"  # A number: that id's embedding.
    layer_norm_epsilon: float = 1e-5
    # Before each sublayer and at a stack's end; or after each sublayer and on the embeddings.
    norm: NormPlace = "before"
    learned_positions: int = 0  # How many there are. 0: sinusoids, which have no limit.
    scale_embedding: bool = True  # By the root of the hidden size.
    activation: Activation = "relu"
    # In the encoder, a token attends to its own block and to the global tokens.
    block_size: int = 0  # 0: to the whole document.
    global_tokens: int = 0
    stagger_blocks: bool = True  # Every second layer moves the blocks by half of one.
    chunk_size: int = 0  # Above 0, the encoder reads overlapping chunks, each alone.
    head_width: int = 0  # 0: the hidden size over the heads.
    # Positions as a learned bias on attention's scores: one number for each bucket of distances.
    position_buckets: int = 0  # 0: positions are added to the embeddings.
    position_reach: int = 128  # Tokens further apart share one bucket.
    embeddings: Embeddings = "shared"
    scale_output: bool = False  # The last states are divided by the root of the hidden size.
    family: str = "pegasus"  # The name of a file in families/.

    def __post_init__(self) -> None:
        for name in ("vocab_size", "ffn_size", "heads", "encoder_layers", "decoder_layers"):
            size = getattr(self, name)
            require(size >= 1, f"Model.{name} is {size}. Set it to 1 or more.")
        require(
            self.hidden_size >= 4 and self.hidden_size % 2 == 0,
            f"Model.hidden_size is {self.hidden_size}, but positions are half sines and half "
            "cosines. Set it to an even number, 4 or more.",
        )
        require(
            self.head_width > 0 or self.hidden_size % self.heads == 0,
            f"Model.heads ({self.heads}) does not divide Model.hidden_size ({self.hidden_size}). "
            "Change one so that it does.",
        )
        require(
            self.head_width >= 0,
            f"Model.head_width is {self.head_width}. Set it above 0, or to 0 for the hidden size "
            "over the heads.",
        )
        if self.head_width * self.heads == self.hidden_size:  # One model has one spelling.
            object.__setattr__(self, "head_width", 0)
        require(
            self.layer_norm_epsilon > 0,
            f"Model.layer_norm_epsilon is {self.layer_norm_epsilon}. Set it above 0, as in 1e-5.",
        )
        if isinstance(self.start_token, str):
            _require_choice("Model.start_token", self.start_token, get_args(StartToken))
        require(
            0 <= self.start_id < self.vocab_size,
            f"Model.start_token is {self.start_token}. Give an id below {self.vocab_size:,}.",
        )
        _require_choice("Model.norm", self.norm, get_args(NormPlace))
        _require_choice("Model.activation", self.activation, get_args(Activation))
        _require_choice("Model.embeddings", self.embeddings, get_args(Embeddings))
        self._check_positions()
        self._check_blocks()
        self._check_chunks()

    def _check_positions(self) -> None:
        _require_choice(
            "Model.position_frequencies", self.position_frequencies, get_args(PositionFrequencies)
        )
        learned, buckets, reach = self.learned_positions, self.position_buckets, self.position_reach
        require(
            learned >= 0,
            f"Model.learned_positions is {learned}. Set it to the longest sequence, or to 0 for "
            "sinusoids.",
        )
        require(
            not (learned or buckets) or self.position_frequencies == "transformers",
            "Model.position_frequencies applies only to sinusoids. Leave it out, or set "
            "Model.learned_positions and Model.position_buckets to 0.",
        )
        require(
            buckets > 0 or (buckets, reach) == (0, ModelConfig.position_reach),
            "Model.position_reach applies only to positions in buckets. Set "
            "Model.position_buckets above 0, or leave out both.",
        )
        require(
            not buckets or (4 <= buckets <= _MOST_BUCKETS and buckets // 2 < reach <= MAX_LENGTH),
            f"Model.position_buckets is {buckets}, and Model.position_reach {reach}. Give 4 to "
            f"{_MOST_BUCKETS:,} buckets, and a reach above half their number, up to "
            f"{MAX_LENGTH:,}. T5 has 32 and 128.",
        )
        require(
            not buckets or not (learned or self.block_size),
            "This model's positions are a bias on attention (Model.position_buckets), which goes "
            "with neither Model.learned_positions nor attention in blocks (--model long). Leave "
            "those out. For long documents, give --model chunks.",
        )

    def _check_blocks(self) -> None:
        for name in ("block_size", "global_tokens"):
            size = getattr(self, name)
            require(
                0 <= size <= MAX_LENGTH, f"Model.{name} is {size}. Set it from 0 to {MAX_LENGTH:,}."
            )
        require(
            self.block_size > 0 or (self.stagger_blocks and not self.global_tokens),
            "Model.global_tokens and Model.stagger_blocks apply only to attention in blocks. Set "
            "Model.block_size too, as --model long does.",
        )
        require(
            self.block_size % 2 == 0 or not self.stagger_blocks,
            f"Model.block_size is {self.block_size}, but staggered blocks move by half of it. Make "
            "it even.",
        )

    def _check_chunks(self) -> None:
        size, most = self.chunk_size, self.within_positions(MAX_LENGTH)
        require(
            size == 0 or _SHORTEST_CHUNK <= size <= most,
            f"Model.chunk_size is {size}. Set it from {_SHORTEST_CHUNK} to {most:,}, the most "
            "that this model reads at once, or to 0 for no chunks.",
        )
        require(
            not (size and self.block_size),
            "A model reads in chunks (Model.chunk_size) or in blocks (Model.block_size), but this "
            "one would do both. Leave out the --model or gin file that adds the second.",
        )

    @property
    def head_size(self) -> int:
        return self.head_width or self.hidden_size // self.heads

    @property
    def start_id(self) -> int:
        """What the decoder takes for the token before the first."""
        if isinstance(self.start_token, int):
            return self.start_token
        return END_ID if self.start_token == "end" else PAD_ID

    def within_positions(self, length: int, *, is_input: bool = False) -> int:
        is_limited = self.learned_positions and not (is_input and self.chunk_size)
        return min(length, self.learned_positions) if is_limited else length

    def check_length(self, flag: str, length: int) -> None:
        is_input = flag == "--input-length"
        more = " To read more, fine-tune it with --model chunks." * is_input
        require(
            self.within_positions(length, is_input=is_input) == length,
            f"{flag} is {length:,}, but this model has learned only {self.learned_positions:,} "
            f"positions. Give {flag} {self.learned_positions} or less.{more}",
        )


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0  # 0: no adapter, so the weights themselves are trained.
    alpha: float | None = None  # None: twice the rank.
    targets: tuple[str, ...] = ("query", "value")  # Patterns of the projections to adapt.
    base_dtype: Literal["float32", "bfloat16"] = "float32"  # Of the frozen matrices.

    def __post_init__(self) -> None:
        require(
            0 <= self.rank <= _HIGHEST_RANK,
            f"--lora-rank is {self.rank}. Give 1 to {_HIGHEST_RANK:,}, such as 16, or 0 for no "
            "adapter.",
        )
        require(
            self.alpha is None or self.alpha > 0, f"Lora.alpha is {self.alpha}. Set it above 0."
        )
        require(bool(self.targets), "Lora.targets is empty. Name some, as in ['query', 'value'].")
        for name in () if self.rank else ("alpha", "targets", "base_dtype"):
            require(
                getattr(self, name) == getattr(LoraConfig, name),
                f"Lora.{name} applies only to an adapter. Add --lora-rank, or leave it out.",
            )

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank


NO_LORA = LoraConfig()


@dataclass(frozen=True)
class ComputeConfig:
    """Speed and memory settings. They change results by rounding only."""

    dtype: str = "auto"
    attention: AttentionKernel = "auto"
    remat: Remat = "auto"
    scan_layers: bool | None = None
    loss_chunk_tokens: int | None = None  # The tokens whose logits a device holds at once.
    keep_gathered: bool | None = None  # Whether a device holds the whole weights through a step.

    def __post_init__(self) -> None:
        require(
            self.dtype.lower() not in ("float16", "fp16", "f16", "half"),
            f"Compute.dtype is {self.dtype!r}, but PEGASUS's activations can overflow 16-bit "
            "floats and there is no loss scaling. Use 'bfloat16', which takes the same memory, "
            "or 'float32'.",
        )
        _require_choice("Compute.dtype", self.dtype, ("auto", "bfloat16", "float32"))
        _require_choice("Compute.attention", self.attention, get_args(AttentionKernel))
        _require_choice("Compute.remat", self.remat, get_args(Remat))
        require(
            self.loss_chunk_tokens is None or self.loss_chunk_tokens >= 1,
            f"Compute.loss_chunk_tokens is {self.loss_chunk_tokens}. Set it to 1 or more, or to "
            "None to have it chosen for the hardware.",
        )
        require(
            self.keep_gathered is not False or self.remat != "none",
            "Compute.keep_gathered is False, but Compute.remat = 'none' keeps all that a layer "
            "has used. Leave out one of them.",
        )


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} cannot be {value!r}. {suggest(value, choices)}")


@dataclass(frozen=True)
class CalibrationConfig:
    candidates: int = 0  # For each document. 0: no calibration.
    diversity: float = 1.0  # As Decoding's. 0: the best of one beam search.
    rank_by: str | None = None  # None: the mean of ROUGE-1, -2 and -L.
    lower_is_better: bool = False
    alpha: float = 0.6  # A candidate's score is its log-probability over its length to this power.
    margin: float = 0.1  # In score, for each place between two candidates.
    weight: float = 0.1
    cross_entropy_weight: float = 0.1

    def __post_init__(self) -> None:
        require(
            self.candidates == 0 or 2 <= self.candidates <= _MOST_CANDIDATES,
            f"--candidates is {self.candidates}. Give 2 to {_MOST_CANDIDATES}, such as 16, or 0 "
            "for no calibration.",
        )
        for name in ("diversity", "alpha", "margin", "cross_entropy_weight"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"Calibration.{name} is {value}. Set it to 0 or more.")
        require(self.weight > 0, f"Calibration.weight is {self.weight}. Set it above 0.")
        require(self.rank_by != "", "--rank-by is empty. Give a name, such as rouge2.")
        require(
            not self.lower_is_better or self.rank_by is not None,
            "Calibration.lower_is_better applies only to a --rank-by. Name one, or leave it out.",
        )
        for field in () if self.candidates else fields(self):
            require(
                getattr(self, field.name) == field.default,
                f"Calibration.{field.name} applies only to calibration. Add --candidates, or "
                "leave it out.",
            )
