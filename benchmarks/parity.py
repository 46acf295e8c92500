"""Exports a checkpoint, and counts where Transformers then differs: in ids, and in summaries.

python -m benchmarks.parity --checkpoint runs/tuned --data validation.jsonl --field document
"""

import argparse
import collections
import dataclasses
import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import fsspec
import numpy as np
import torch
import transformers

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.decoding.batches import BatchDecoder
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.interop.tokenizer_files import PieceModel
from pegasus_jax.loading.conversion import export_model
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.family import family_named
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.text.ids import END_ID, PAD_ID, PEGASUS_IDS
from pegasus_jax.text.vocabulary import (
    SentencePieceVocabulary,
    Vocabulary,
    cut_and_end,
)

BATCH_SIZE = 20
_SPELLED_SPECIAL = re.compile(r"<(/?s|pad|unk|mask|mask_[12]|unk_\d+)>")


def compare_ids(vocabulary: Vocabulary, tokenizer: Any, texts: Sequence[str]) -> dict[str, int]:
    """How many texts get the same ids, and how many differ in each way."""
    counts: collections.Counter[str] = collections.Counter()
    encoded = tokenizer(list(texts), verbose=False).input_ids
    for text, ours, theirs in zip(texts, vocabulary.encode_all(texts), encoded, strict=True):
        if _their_ids([*ours, END_ID], vocabulary) == theirs:
            counts["same"] += 1
        elif _SPELLED_SPECIAL.search(text):
            counts["spelled special token"] += 1
        else:
            is_tie = _is_tie(vocabulary, ours.tolist(), theirs[:-1])
            counts["tie between two splits" if is_tie else "other"] += 1
    return dict(counts)


def _their_ids(ids: Iterable[int], vocabulary: Vocabulary) -> list[int]:
    first = family_named(vocabulary.kind).transformers.first_ids
    return [first[each] if each < len(first) else int(each) for each in ids]


def _is_tie(vocabulary: Vocabulary, ours: list[int], theirs: list[int]) -> bool:
    if not isinstance(vocabulary, SentencePieceVocabulary):
        return False
    pieces = PieceModel.FromString(vocabulary.newline_model).pieces
    splits = [[pieces[i - PEGASUS_IDS.piece_offset] for i in ids] for ids in (ours, theirs)]
    spellings = {"".join(each.piece for each in split) for split in splits}
    one, other = (sum(each.score for each in split) for split in splits)
    # SentencePiece adds the scores up in fp32, over the whole text.
    return len(spellings) == 1 and abs(one - other) <= 4 * np.spacing(np.float32(-one))


def compare_summaries(
    checkpoint: Checkpoint, peer: Any, texts: Sequence[str], beam_size: int
) -> dict[str, int]:
    about, mesh = checkpoint.about, make_mesh(MeshConfig())
    decoding = dataclasses.replace(
        about.decoding,
        beam_size=beam_size,
        length_penalty="transformers",
        temperature=0.0,
        max_length=about.decoding.max_length or about.target_length,
    )
    weights = load_weights(checkpoint, mesh)
    compute = ComputeConfig(dtype="float32")
    ids = about.vocabulary.ids
    decoder = BatchDecoder(about.model, compute, mesh, BATCH_SIZE, about.input_length, ids)
    inputs = [cut_and_end(ids, about.input_length) for ids in about.vocabulary.encode_all(texts)]
    search = {"length_penalty": decoding.alpha, "early_stopping": decoding.early_stopping}

    pad, end = _their_ids((PAD_ID, END_ID), about.vocabulary)
    same, distinct = 0, set()
    for batch in filter(None, decoder(decoder.lay_out(weights), inputs, Settings.of(decoding))):
        rows = [torch.tensor(_their_ids(inputs[index], about.vocabulary)) for index in batch]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad)
        generated = peer.generate(
            padded,
            attention_mask=padded != pad,
            num_beams=beam_size,
            do_sample=False,
            **(search if beam_size > 1 else {}),
        )
        for decoded, row in zip(batch.values(), generated.tolist(), strict=True):
            ours = _through(end, _their_ids(decoded.tokens_NL[0], about.vocabulary))
            same += ours == _through(end, row[1:])
            distinct.add(ours)
    return {"examples": len(inputs), "same": same, "distinct_summaries": len(distinct)}


def compare(
    name: paths.PathLike, texts: Sequence[str], beam_sizes: Sequence[int] = (1, 8)
) -> dict[str, Any]:
    checkpoint = open_checkpoint(name)
    with tempfile.TemporaryDirectory() as folder:
        export_model(
            checkpoint.path if checkpoint.read_foreign is None else name, paths.Path(folder)
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        return {
            "step": checkpoint.about.step,
            "ids": compare_ids(checkpoint.about.vocabulary, tokenizer, texts),
            **{
                f"beam_{size}" if size > 1 else "greedy": compare_summaries(
                    checkpoint, peer, texts, size
                )
                for size in beam_sizes
            },
        }


def _through(end: int, ids: list[int]) -> tuple[int, ...]:
    return tuple(ids[: ids.index(end) + 1] if end in ids else ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--data", required=True, help="JSON Lines, perhaps gzipped")
    parser.add_argument("--field", default="document")
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--beam-sizes", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    with fsspec.open(options.data, compression="infer") as file:
        rows = map(json.loads, itertools.islice(file, options.examples))
        texts = [row[options.field].strip() for row in rows]
    print(json.dumps(compare(options.checkpoint, texts, options.beam_sizes)))


if __name__ == "__main__":
    main()
