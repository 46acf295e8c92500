"""Beam search beside Transformers and, with BASE, beside CTranslate2."""

import collections
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import models, turns
from benchmarks.turns import MATMUL, OURS, Round
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.flops import training_flops
from pegasus_jax.text.ids import END_ID, PAD_ID, PEGASUS_IDS

MODEL = models.MODELS["base"]
DOCUMENTS, INPUT_LENGTH, BEAM, LENGTH = 4, 512, 8, 32
NEVER_WRITTEN = [PAD_ID, *range(END_ID + 1, PEGASUS_IDS.unknown)]


def ours(
    model: ModelConfig = MODEL,
    documents: int = DOCUMENTS,
    length: int = LENGTH,
    read: int = INPUT_LENGTH,
    *,
    at_once: int = DOCUMENTS,
    attention: Any = "auto",
) -> Round:
    from pegasus_jax.decoding.batches import BatchDecoder
    from pegasus_jax.decoding.settings import Settings

    weights, mesh = models.our_weights(model)
    settings = Settings.of(DecodingConfig(beam_size=BEAM, min_length=length, max_length=length))
    decoder = BatchDecoder(
        model, ComputeConfig(attention=attention), mesh, at_once, read, PEGASUS_IDS
    )
    laid_out, inputs = decoder.lay_out(weights), list(models.random_ids(model, documents, read))

    def decode() -> tuple[float, Any]:
        found = collections.ChainMap(*decoder(laid_out, inputs, settings))
        return documents, [found[index].tokens_NL[0].tolist() for index in range(documents)]

    return decode


def transformers_peer(
    folder: Path,
    model: ModelConfig = MODEL,
    documents: int = DOCUMENTS,
    length: int = LENGTH,
    read: int = INPUT_LENGTH,
) -> Round:
    import torch

    device = models.torch_device()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    peer = models.transformers_model(folder).to(device, dtype).eval()
    inputs = torch.tensor(models.random_ids(model, documents, read)).to(device, torch.long)
    options: dict[str, Any] = {"min_new_tokens": length, "max_new_tokens": length}
    options |= {"num_beams": BEAM, "forced_eos_token_id": None, "suppress_tokens": NEVER_WRITTEN}
    return lambda: (documents, peer.generate(inputs, **options)[:, 1:].tolist())


def convert_for_ctranslate2(folder: Path) -> None:
    from ctranslate2.converters.transformers import PegasusLoader

    loader, peer = PegasusLoader(), models.transformers_model(folder)
    peer.config.normalize_before = True  # Its loader reads keys that Transformers no longer writes.
    peer.config.normalize_embedding = False
    spec = loader.get_model_spec(peer)
    loader.set_vocabulary(spec, [str(number) for number in range(MODEL.vocab_size)])
    spec.config.decoder_start_token = spec.config.bos_token = "0"
    spec.config.eos_token, spec.config.unk_token = "1", "105"
    spec.validate()
    spec.optimize()
    (folder / "ctranslate2").mkdir()
    spec.save(str(folder / "ctranslate2"))


def ctranslate2_peer(folder: Path, compute_type: str) -> Round:
    import ctranslate2

    threads = len(os.sched_getaffinity(0))
    peer = ctranslate2.Translator(
        str(folder / "ctranslate2"), compute_type=compute_type, intra_threads=threads
    )
    inputs = models.random_ids(MODEL, DOCUMENTS, INPUT_LENGTH).astype(str).tolist()
    options: dict[str, Any] = {"min_decoding_length": LENGTH, "max_decoding_length": LENGTH}
    options["suppress_sequences"] = [[str(number)] for number in NEVER_WRITTEN]

    def decode() -> tuple[float, Any]:
        results = peer.translate_batch(inputs, beam_size=BEAM, **options)
        return DOCUMENTS, [list(map(int, each.hypotheses[0])) for each in results]

    return decode


def document_flops(model: ModelConfig, length: int, read: int) -> float:
    """A third of training's: the forward pass, with a document's beams as one long target."""
    return training_flops(model, 1, {"inputs": read, "targets": BEAM * length}) / 3


def compare(name: str = "base") -> float:
    model = models.MODELS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        turns.apart(models.save_for_peers, model, folder)
        contenders: dict[str, turns.Contender] = {
            OURS: functools.partial(ours, model),
            "Transformers": functools.partial(transformers_peer, folder, model),
        }
        if model == MODEL and importlib.util.find_spec("ctranslate2"):
            turns.apart(convert_for_ctranslate2, folder)
            for kind in ("float32", "int8"):
                contenders[f"CTranslate2, {kind}"] = functools.partial(
                    ctranslate2_peer, folder, kind
                )
        records = turns.take_turns(contenders | {MATMUL: models.matmul}, rounds=3)
    title = f"Beam {BEAM}: {name}, {DOCUMENTS} documents, {INPUT_LENGTH} in, exactly {LENGTH} out"
    turns.show(title, "Documents", records, document_flops(model, LENGTH, INPUT_LENGTH))
    for peer in list(contenders)[1:]:
        pairs = zip(records[OURS].first_result, records[peer].first_result, strict=True)
        print(f"{peer} wrote {sum(a == b for a, b in pairs)} of our {DOCUMENTS} summaries.")
    return turns.speedup(records, "Transformers")
