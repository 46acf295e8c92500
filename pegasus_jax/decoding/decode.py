"""The compiled parts of decoding. They work on a pool of rows, each of which holds a document.

A document's beams go through the decoder as the tokens of its row. They therefore share one copy
of its cross-attention keys and values, and one cache. Nothing in the cache moves: each beam keeps
a mask of the slots that hold its ancestors, and a slot that no beam needs is used again. Beams
soon have the same ancestors, so W beams need little more room than one.
Shapes: B rows, W beams, L length, T input tokens, S slots, V vocabulary.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from pegasus_jax.decoding import few_rows, rules, sampling, search
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.cross_entropy import logits
from pegasus_jax.model.gathering import gather_matrices
from pegasus_jax.model.parts.attention import Cache, KeysValues
from pegasus_jax.model.parts.patterns import masked
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import DecoderLayer, Transformer
from pegasus_jax.model.weights import Weights, bind, matrix_axes
from pegasus_jax.runtime.sharding import batch_sharding, replicated, row_shards
from pegasus_jax.text.ids import PAD_ID, IdLayout


class LaidOut(NamedTuple):
    """Weights as decoding reads them."""

    model: Transformer  # Without the decoder's layers.
    layers: list[DecoderLayer]  # Not stacked: a scan would copy weights and caches at every step.

    def whole(self) -> Transformer:
        """With its layers stacked again, to score summaries."""
        model = nnx.clone(self.model)
        model.decoder.layers = jax.tree.map(lambda *each: jnp.stack(each), *self.layers)
        return model


class Documents(NamedTuple):
    search: search.Search
    key_B2: jax.Array  # For sampling.
    real_BT: jax.Array
    memories: list[KeysValues]  # One for each layer.


class Pool(NamedTuple):
    documents: Documents
    caches: list[KeysValues]
    ancestors_BWS: jax.Array
    positions_BS: jax.Array  # Of the token that each slot holds.


class PoolReport(NamedTuple):
    """What every host reads of a pool."""

    going_B: Any
    tokens_BNL: Any
    scores_BN: Any
    slots_needed: Any


class Sizes(NamedTuple):
    rows: int
    input_length: int
    slots: int


class Decoder:
    """`resized`, `narrowed`, `admit` and `advance` consume what they update."""

    def __init__(
        self, model: ModelConfig, compute: ComputeConfig, mesh: Mesh, ids: IdLayout
    ) -> None:
        self._model, self._ids = model, ids
        self._runtime = Runtime.resolve(compute, mesh, packed=False)
        # Otherwise `lay_out` gathers or narrows the weights.
        self.keeps_values = mesh.size == 1 and self._runtime.dtype == jnp.float32
        self.empty = jax.jit(self._empty, static_argnums=0)
        self._fitted = jax.jit(lambda x, shape: self._placed(_fit(x, shape)), static_argnums=1)
        self._taken = jax.jit(self._take)
        self.encode = jax.jit(self._encode)
        self.admit = jax.jit(self._admit, donate_argnums=0)
        self.advance = jax.jit(
            self._advance, donate_argnums=1, out_shardings=(None, replicated(mesh))
        )
        axes, dtype = matrix_axes(model), self._runtime.dtype
        self._gathered = jax.jit(lambda weights: gather_matrices(weights, axes, mesh, dtype))

    def lay_out(self, weights: Weights, *, consume: bool = False) -> LaidOut:
        """To `consume` frees each of the decoder's stacked weights once it is split."""
        model = bind(self._model, weights if self.keeps_values else self._gathered(weights))
        if few_rows.applies(self._runtime):
            few_rows.put_weights_first(model.decoder.layers)
        named, structure = jax.tree.flatten_with_path(model.decoder.layers)
        del model.decoder.layers
        columns = []
        for path, stacked in named:
            columns.append(_split(stacked, few_rows.TRANSPOSED in jax.tree_util.keystr(path)))
            if consume:
                jax.block_until_ready(columns[-1])
                stacked.delete()
        rows = zip(*columns, strict=True)
        return LaidOut(model, [jax.tree.unflatten(structure, row) for row in rows])

    def resized(self, pool: Pool, sizes: Sizes, settings: Settings) -> Pool:
        """Cuts or pads the documents and the caches."""

        def fit(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            return x if x.shape == like.shape else _in_place_of(x, self._fitted(x, like.shape))

        return jax.tree.map(fit, pool, self.empty.eval_shape(sizes, settings))

    def narrowed(self, pool: Pool, kept: jax.Array) -> Pool:
        """`kept` has some rows of each shard, counted there."""
        return jax.tree.map(lambda x: _in_place_of(x, self._taken(x, kept)), pool)

    def _empty(self, sizes: Sizes, settings: Settings) -> Pool:
        model, rows = self._model, sizes.rows

        def blank(length: int) -> list[KeysValues]:
            shape = rows, model.heads, length, model.head_size
            return [KeysValues(*[jnp.zeros(shape, self._runtime.dtype)] * 2)] * model.decoder_layers

        idle = search.start(jnp.zeros(rows, bool), settings)
        keys, real = jnp.zeros((rows, 2), jnp.uint32), jnp.zeros((rows, sizes.input_length), bool)
        empty = Pool(
            Documents(idle, keys, real, blank(sizes.input_length)),
            blank(sizes.slots),
            jnp.zeros((rows, settings.width, sizes.slots), bool),
            jnp.zeros((rows, sizes.slots), jnp.int32),
        )
        return self._placed(empty)

    def _take(self, x: jax.Array, kept: jax.Array) -> jax.Array:
        return self._placed(jax.lax.collapse(search.pick(self._by_shard(x), kept), 0, 2))

    def _encode(self, weights: LaidOut, inputs: jax.Array, settings: Settings) -> Documents:
        runtime, real = self._runtime, inputs != PAD_ID
        positions = jnp.indices(inputs.shape)[1]
        encoded = weights.model.encode(inputs, real.astype(jnp.int32), positions, runtime)
        arriving = Documents(
            search.start(real.any(1), settings),
            sampling.document_keys(inputs, settings),
            real,
            [layer.cross_attention.keys_values(encoded, runtime) for layer in weights.layers],
        )
        return self._placed(arriving)

    def _admit(self, documents: Documents, arriving: Documents, rows: jax.Array) -> Documents:
        """Puts each into a row of its own shard, counted there. Past the end is nowhere."""

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            by_shard = map(self._by_shard, (old, rows, _fit(new, (len(new), *old.shape[1:]))))
            written = jax.vmap(lambda old, rows, new: old.at[rows].set(new, mode="drop"))(*by_shard)
            return written.reshape(old.shape)

        return self._placed(jax.tree.map(put, documents, arriving))

    def _advance(
        self, weights: LaidOut, pool: Pool, settings: Settings, rows_wanted: jax.Array
    ) -> tuple[Pool, PoolReport]:
        """Decodes until every shard has so many idle rows, or until the caches are full."""

        def goes_on(pool: Pool) -> jax.Array:
            idle = ~self._by_shard(pool.documents.search.going_B)
            has_room = _slots_needed(pool) <= pool.ancestors_BWS.shape[-1]
            return has_room & (idle.sum(1).min() < rows_wanted)

        pool = jax.lax.while_loop(goes_on, functools.partial(self._step, weights, settings), pool)
        now, best = pool.documents.search, slice(settings.n_best)
        results = now.finished_BNL[:, best], now.score_BN[:, best]
        return self._placed(pool), PoolReport(now.going_B, *results, _slots_needed(pool))

    def _step(self, weights: LaidOut, settings: Settings, pool: Pool) -> Pool:
        now = pool.documents.search
        free_B1S = ~pool.ancestors_BWS.any(1, keepdims=True)
        own_BWS = free_B1S & (free_B1S.cumsum(-1) == jnp.arange(settings.width)[:, None] + 1)
        positions_BS = jnp.where(own_BWS.any(1), now.position_B[:, None], pool.positions_BS)
        pool = pool._replace(ancestors_BWS=pool.ancestors_BWS | own_BWS, positions_BS=positions_BS)
        logits_BWV, caches = self._logits(weights, pool, own_BWS.argmax(-1), settings)

        ruled = functools.partial(
            rules.log_probabilities, settings=settings, ids=self._ids, start_id=self._model.start_id
        )
        next_BWV = jax.vmap(jax.vmap(ruled, (0, 0, None, None)))(
            logits_BWV, now.tokens_BWL, now.position_B, pool.documents.real_BT.sum(1)
        )
        if settings.beam_size > 1:
            now = search.extend_beams(now, next_BWV, settings, self._top_k)
        elif settings.diversity is not None:
            chosen_BW = search.choose_apart(now, next_BWV, settings, self._top_k)
            now = search.extend_paths(now, next_BWV, chosen_BW, settings)
        else:
            keys = pool.documents.key_B2
            chosen_BW = sampling.choose(next_BWV, keys, now.position_B, settings, self._top_k)
            now = search.extend_paths(now, next_BWV, chosen_BW, settings)
        inherited_BWS = search.pick(pool.ancestors_BWS, now.parents_BW)
        documents = pool.documents._replace(search=now)
        kept_BWS = inherited_BWS & now.going_B[:, None, None]
        return self._placed(Pool(documents, caches, kept_BWS, positions_BS))

    def _logits(
        self, weights: LaidOut, pool: Pool, slots_BW: jax.Array, settings: Settings
    ) -> tuple[jax.Array, list[KeysValues]]:
        (model, layers), documents, runtime = weights, pool.documents, self._runtime
        position_B = jnp.minimum(documents.search.position_B, settings.max_length - 1)
        position_BW = jnp.broadcast_to(position_B[:, None], slots_BW.shape)
        last_BW1 = jnp.maximum(position_BW - 1, 0)[..., None]
        previous_BW = jnp.take_along_axis(documents.search.tokens_BWL, last_BW1, axis=-1)[..., 0]
        x_BWD = model.embed_previous(previous_BW, position_BW, settings.max_length, runtime)
        bias_BSH = model.decoder.bias(pool.positions_BS - position_B[:, None])
        attend = masked(pool.ancestors_BWS, None if bias_BSH is None else bias_BSH.mT[:, :, None])
        attend_to_memory = masked(documents.real_BT[:, None])
        caches = []
        for layer, memory, held in zip(layers, documents.memories, pool.caches, strict=True):
            cache = Cache(held, slots_BW)
            x_BWD, held = layer(x_BWD, attend, memory, attend_to_memory, runtime, cache)
            caches.append(held)
        table, bias = model.output_weights(runtime)
        to_logits = few_rows.product if few_rows.applies(runtime) else logits
        table = runtime.constrain(table, "vocab", None)
        x_BWD = model.for_logits(model.decoder.finish(x_BWD, runtime))
        return runtime.constrain(to_logits(x_BWD, table, bias), "rows"), caches

    def _top_k(self, x: jax.Array, k: int) -> Sequence[jax.Array]:
        """Left to itself, the compiler gathers every row's logits onto every device for a top-k."""
        mesh = self._runtime.mesh
        rows, local = batch_sharding(mesh).spec, functools.partial(search.top_k_by_blocks, k=k)
        return jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=rows)(x)

    def _by_shard(self, x: jax.Array) -> jax.Array:
        return x.reshape(row_shards(self._runtime.mesh), -1, *x.shape[1:])

    def _placed(self, tree: Any) -> Any:
        """Always the same sharding, or a function would be compiled again for each."""
        by_heads = self._model.heads % self._runtime.mesh.shape["tensor"] == 0
        return jax.tree.map(
            lambda x: self._runtime.constrain(x, "rows", *["heads"] * (by_heads and x.ndim == 4)),
            tree,
        )


@functools.partial(jax.jit, static_argnums=1)
def _split(stacked: jax.Array, transposed: bool) -> list[jax.Array]:
    return [layer.T if transposed else layer for layer in jnp.unstack(stacked)]


def _in_place_of(old: jax.Array, new: jax.Array) -> jax.Array:
    """A pool changes an array at a time, so that memory never holds it twice."""
    new.block_until_ready()
    old.delete()
    return new


def _slots_needed(pool: Pool) -> jax.Array:
    """For what the caches hold, and for the next step."""
    _, width, slots = pool.ancestors_BWS.shape
    used_BS = pool.ancestors_BWS.any(1)
    return jnp.maximum(used_BS.sum(1).max() + width, (used_BS * jnp.arange(1, slots + 1)).max())


def _fit(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cut or padded at the end of each axis."""
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
