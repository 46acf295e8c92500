"""One checkpoint whose weights are the mean of several."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.checkpoints.saver import save_alone
from pegasus_jax.errors import require
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.loading.weights import load_weights, one_device
from pegasus_jax.model.weights import Weights, by_name
from pegasus_jax.runtime import paths
from pegasus_jax.store.guard import check_empty

_RELATED = 0.5  # Models from different seeds have a likeness near 0, and fine-tunings near 1.


def average(names: Sequence[str], count: int | None, out: paths.Path) -> list[Checkpoint]:
    """Of the checkpoints named, or of the last or best steps of one run. Returns those."""
    check_empty(out)
    first, *others = sources = _chosen(names, count)
    for other in others:
        require(
            (other.about.model, other.about.vocabulary.digest)
            == (first.about.model, first.about.vocabulary.digest),
            f"{other.path} has another model or vocabulary than {first.path}. Average the "
            "checkpoints of one run, or of runs from one start.",
        )
        for name in ("prefix", "truncation_side", "long_documents"):
            ours, theirs = getattr(first.about, name), getattr(other.about, name)
            require(
                ours == theirs,
                f"{other.path} has the {name} {theirs!r}, and {first.path} has {ours!r}. Average "
                "models that read their documents alike.",
            )
    # Adapters are merged first: the product of two means is not the mean of the products.
    total, documents = load_weights(first, one_device()), first.about.documents
    for other in others:
        weights = load_weights(other, one_device())
        is_related = len(names) == 1 or bool(_runs_of(first) & _runs_of(other))
        require(
            is_related or _likeness(total, weights) > _RELATED,
            f"{first.path} and {other.path} have no common ancestor, so the mean of their weights "
            "would be worse than either. Average the checkpoints of one run, or of runs with one "
            "--init-from.",
        )
        total = jax.tree.map(jnp.add, total, weights)
        documents = documents.with_more(other.about.documents.values)
    stage = {"stage": "average", "tasks": [], "init_from": [str(each.path) for each in sources]}
    about = dataclasses.replace(
        first.about,
        origin=[*first.about.origin, stage | {"steps": 0}],
        # Only what tells `evaluate` which data the run trained on.
        run={key: value for key, value in first.about.run.items() if key == "config"},
        adaptation=None,
        documents=documents,
    )
    save_alone(jax.tree.map(lambda each: each / len(sources), total), about, out)
    return sources


def _runs_of(checkpoint: Checkpoint) -> set[str]:
    return {stage["run"] for stage in checkpoint.about.origin if "run" in stage}


def _likeness(ours: Weights, theirs: Weights) -> float:
    """The median cosine of their matrices, which shows a descent that no record tells of."""
    pairs = zip(by_name(ours).items(), by_name(theirs).values(), strict=True)
    return statistics.median(
        float(optax.losses.cosine_similarity(one.ravel(), other.ravel(), epsilon=1e-12))
        for (name, one), other in pairs
        if name.endswith("kernel")
    )


def _chosen(names: Sequence[str], count: int | None) -> list[Checkpoint]:
    require(count != 1, "--count is 1, which leaves nothing to average. Give 2 or more.")
    if len(names) > 1:
        require(not count, "--count chooses among one run's steps. Name one run, or leave it out.")
        return list(map(open_checkpoint, names))
    open_checkpoint(names[0])  # For its message, if there is none.
    found = list(itertools.islice(Checkpoint.ranked_in(paths.as_path(names[0])), count))
    require(
        len(found) >= max(count or 0, 2),
        f"{names[0]} gives {len(found) or 1} checkpoint(s), and {max(count or 0, 2)} are needed. "
        "Name several, or have the run keep more, with Checkpoints.keep or Checkpoints.keep_best.",
    )
    return found
