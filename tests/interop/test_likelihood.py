"""Log-likelihoods and logits from the public API, beside Transformers'."""

import jax
import numpy as np
import pytest
import torch

from pegasus_jax import Model, Summarizer, UserError
from pegasus_jax.inference import writer
from pegasus_jax.loading.weights import one_device
from tests.interop.barts import load
from tests.interop.peers import transformers_logits
from tests.texts import documents, pairs, write_rows

ROWS = [
    *pairs(9),
    {"document": documents(1, sentences=(30, 30))[0], "summary": documents(1)[0][:99]},
]
DOCUMENTS = [row["document"] for row in ROWS] + ["", "The cat quits."]
SUMMARIES = [row["summary"] for row in ROWS] + ["The cat", ""]


@pytest.fixture(scope="module")
def summarizer(bart):
    return Summarizer(bart, batch_size=8, long_documents="cut")


def test_barts_log_likelihoods_are_those_of_transformers(bart, summarizer, caplog):
    tokenizer, peer = load(bart)
    expected = []
    for document, summary in zip(DOCUMENTS, SUMMARIES, strict=True):
        inputs = tokenizer(document, truncation=True, max_length=64, return_tensors="pt")
        labels = tokenizer(summary, return_tensors="pt").input_ids
        with torch.no_grad():
            expected.append(-peer(**inputs, labels=labels).loss.item() * labels.numel())
    assert summarizer.log_likelihood(iter(DOCUMENTS), SUMMARIES) == pytest.approx(
        expected, rel=2e-6
    )
    assert "1 of 12 documents were cut" in caplog.text
    assert summarizer.log_likelihood([], []) == []


def test_summarizing_frees_the_stacked_weights_and_changes_no_log_likelihood(bart, monkeypatch):
    def bytes_held():
        return sum(each.nbytes for each in jax.live_arrays())

    monkeypatch.setattr(writer, "make_mesh", lambda _: one_device())
    summarizer = Summarizer(bart, max_length=4, min_length=0)
    expected, before = summarizer.log_likelihood(DOCUMENTS[:2], SUMMARIES[:2]), bytes_held()
    summarizer.summarize(DOCUMENTS[:1])
    assert bytes_held() < before + 1000
    found = summarizer.log_likelihood(DOCUMENTS[:2], SUMMARIES[:2])
    assert found == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("The cat.", "The cat"), "a list of documents"),
        ((["The cat."], "The cat"), "a list of summaries"),
        ((["The cat."], ["The", "cat"]), "1 documents and 2 summaries"),
        ((["The cat."], [None]), "Summary 1 is NoneType"),
        ((["The cat."], ["The cat " * 64]), "this model takes 64"),
    ],
)
def test_wrong_pairs_are_refused(summarizer, given, message):
    with pytest.raises(UserError, match=message):
        summarizer.log_likelihood(*given)


def test_a_models_logits_and_loss_are_those_of_transformers(saved, peer, vocabulary, tmp_path):
    model, file = Model(saved), tmp_path / "train.jsonl"
    write_rows(file, pairs(30))
    weights, lengths = model.load_weights(), {"input_length": 64, "target_length": 8}
    batch = next(model.batches(8, files=file, pack=False, **lengths))
    inputs, targets = np.asarray(batch["inputs"]), np.asarray(batch["targets"])
    expected, real = transformers_logits(peer, inputs, targets), targets != 0
    logits = np.asarray(jax.jit(model.logits)(weights, batch))
    np.testing.assert_allclose(logits[real], expected[real], rtol=0, atol=2e-5)

    chosen = np.take_along_axis(np.asarray(jax.nn.log_softmax(expected)), targets[..., None], -1)
    sums = (chosen[..., 0] * real).sum(1)
    assert jax.jit(model.loss)(weights, batch) == pytest.approx(-sums.sum() / real.sum(), rel=2e-6)
    texts = ([vocabulary.decode(row) for row in side] for side in (inputs, targets))
    assert Summarizer(saved, long_documents="cut").log_likelihood(*texts) == pytest.approx(
        sums, rel=2e-6
    )

    with pytest.raises(UserError, match=r"no setting Data.fils"):
        model.batches(8, fils=file)
    with pytest.raises(UserError, match="is not empty"):
        model.save(weights, tmp_path)
    with pytest.raises(UserError, match=r"not this model's weights.*embedding"):
        model.save(weights | {"embedding": weights["embedding"][1:]}, tmp_path / "out")
    model.save(jax.tree.map(np.float64, jax.device_get(weights)), tmp_path / "out")
    jax.tree.map(np.testing.assert_array_equal, Model(tmp_path / "out").load_weights(), weights)
