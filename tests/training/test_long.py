"""From a dense checkpoint to a model for long documents, as a user goes."""

import os
import signal

import jax
import numpy as np
import pytest

from pegasus_jax import Model, Summarizer, UserError
from pegasus_jax.config import parsing
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.decoding.likelihood import batches_by_length
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.weights import by_name
from tests.interop import barts
from tests.interop.foreign import our_logits, random_ids, weights_at
from tests.jobs import metrics, outcome, run_job
from tests.texts import documents, write_rows

pytestmark = pytest.mark.medium

BLOCKS = ["--gin.Model.block_size=16", "--gin.Model.global_tokens=4"]


@pytest.fixture(scope="module")
def extending(micro, tmp_path_factory):
    texts = documents(300, sentences=(2, 18))
    rows = [{"document": text, "summary": text.partition(".")[0]} for text in texts]
    ragged = write_rows(tmp_path_factory.mktemp("ragged") / "ragged.jsonl", rows)
    return [
        *("finetune", "--init-from", micro.pretrained, *BLOCKS, "--gin.Data.length_groups=2"),
        *("--data", ragged, "--input-length", 160),
        *("--validation-data", micro.held_out, "--target-length", 16, "--batch-size", 8),
        *("--steps", 20, "--eval-every", 10),
    ]


def test_conversion_keeps_every_weight_and_adds_the_globals(micro, extending, tmp_path, command):
    err = command(*extending, "--workdir", tmp_path / "long", "--steps", 0, "--eval-every", 0).err
    assert "Converted the model" in err
    assert "Packing is off" in err
    dense, long = (by_name(weights_at(name)) for name in (micro.pretrained, tmp_path / "long"))
    drawn = np.asarray(long.pop("global_embedding"))
    pieces = {row.tobytes() for row in np.asarray(dense["embedding"])[105:]}
    assert len(pieces & {row.tobytes() for row in drawn}) == 4
    assert len(long) == len(dense) + 2
    for name, weight in long.items():
        np.testing.assert_array_equal(weight, dense[name.replace("global_norm", "norm")])
    command("export", "--checkpoint", tmp_path / "long", "--out", tmp_path / "exported")
    assert type(barts.load(tmp_path / "exported")[1]).__name__.startswith("PegasusX")

    calibrating = [f"Training.init_from = '{tmp_path / 'long'}'", "Calibration.candidates = 2"]
    config = parsing.load([], [*calibrating, f"Data.files = '{micro.pairs}'"])
    data = resolve_run("finetune", config, Site()).config.data
    assert (data.input_length, data.target_length) == (160, 16)

    again = [*extending, "--workdir", tmp_path / "again"]
    more = ["--init-from", tmp_path / "long", "--gin.Model.global_tokens=5"]
    assert "Model.global_tokens is 5 here and 4 there" in command(*again, *more, status=2).err
    assert "cannot be exact" in command(*again, "--gin.Data.pack=True", status=2).err
    assert "without --lora-rank" in command(*again, "--lora-rank", 2, status=2).err


def test_bart_repeats_its_positions_and_reads_short_documents_as_before(micro, tmp_path, command):
    bart = barts.save_small_bart(tmp_path / "bart")
    command(
        *("finetune", "--init-from", bart, "--data", micro.pairs, "--workdir", tmp_path / "long"),
        *("--gin.Model.block_size=128", "--input-length", 200, "--steps", 0, "--eval-every", 0),
    )
    positions = np.asarray(weights_at(tmp_path / "long")["encoder"]["positions"])
    learned = np.asarray(weights_at(bart)["encoder"]["positions"])[2:]
    np.testing.assert_array_equal(positions[2:], np.tile(learned, (4, 1))[:200])
    ids = random_ids(300, [64, 9]), random_ids(300, [5, 7])
    np.testing.assert_allclose(our_logits(tmp_path / "long", *ids), our_logits(bart, *ids), 0, 1e-4)


def test_bart_reads_past_its_positions_in_chunks_with_no_new_weights(extending, tmp_path, command):
    bart, tuned = barts.save_small_bart(tmp_path / "bart"), tmp_path / "chunks"
    ragged = extending[extending.index("--data") + 1]
    start = ["finetune", "--init-from", bart, "--data", ragged, "--gin.Model.chunk_size=32"]
    start += ["--input-length", 400, "--batch-size", 8, "--steps", 2, "--eval-every", 0]
    assert "chunks of 32, which overlap by 8" in command(*start, "--workdir", tuned).err
    shapes = [jax.tree.map(np.shape, weights_at(name)) for name in (bart, tuned)]
    assert shapes[0] == shapes[1]

    text = documents(1, sentences=(9, 10))[0]
    summarizer = Summarizer(tuned, max_length=4)
    (result,) = summarizer.results([text])
    assert 64 < result.read_tokens == result.input_tokens < 400
    whole, other_end = summarizer.log_likelihood([text, f"{text[:-30]}."], ["A cat."] * 2)
    assert whole != other_end
    refusal = command("export", "--checkpoint", tuned, "--out", tmp_path / "out", status=2).err
    assert "--gin.Model.chunk_size=0" in refusal
    dense = ["summarize", "--checkpoint", bart, ragged, "--gin.Model.chunk_size=32"]
    assert "only `finetune` changes a model" in command(*dense, status=2).err

    model = Model(tuned)
    weights, examples = model.load_weights(), [Example(np.arange(5, 25), np.arange(5, 8))] * 16
    packed = next(pack_all(examples, Layout(8, 64, 16, pack=True)))
    assert np.isnan(jax.jit(model.loss)(weights, packed))
    with pytest.raises(UserError, match="one document in a row"):
        model.logits(weights, packed)
    longer = [*start, "--workdir", tmp_path / "other", "--target-length", 65]
    assert "learned only 64 positions" in command(*longer, status=2).err


@pytest.mark.slow
def test_it_trains_on_rows_of_two_lengths_resumes_exactly_and_summarizes(
    micro, extending, tmp_path, command, at_step
):
    command(*extending, "--workdir", tmp_path / "whole")
    rows = metrics(tmp_path / "whole")
    assert {row["input_length"] for row in rows} == {80, 160}
    assert rows[-1]["validation_loss"] < rows[9]["validation_loss"]
    at_step(7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    command(*extending, "--workdir", tmp_path / "stopped", status=75)
    command(*extending, "--workdir", tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
    scores = command(
        *("evaluate", "--checkpoint", tmp_path / "whole", "--data", micro.held_out),
        *("--out", tmp_path / "scores", "--json"),
    ).json
    assert scores["examples"] == 20


@pytest.mark.slow
def test_two_hosts_have_their_short_batches_at_the_same_steps(extending, tmp_path):
    results = run_job([*extending, "--workdir", tmp_path, "--eval-every", 0], processes=2)
    assert [result.status for result in results] == [0, 0], results[0].err
    # About half of the documents are short. Out of step, the hosts would agree in a quarter.
    assert 6 <= sum(row["input_length"] == 80 for row in metrics(tmp_path)[:16]) <= 10


@pytest.mark.slow
def test_pre_training_goes_on_with_only_the_long_documents(micro, tmp_path, command):
    texts = documents(40, sentences=(30, 40)) + documents(360, seed=1)
    corpus = write_rows(tmp_path / "corpus.jsonl", texts)
    others = documents(40, seed=2, sentences=(30, 40)) + documents(360, seed=3)
    held_out = write_rows(tmp_path / "held_out.jsonl", others)
    pretrain = [
        *("pretrain", "--init-from", micro.pretrained, *BLOCKS, "--objective", "long"),
        *("--data", corpus, "--input-length", 1024, "--steps", 2, "--gin.Data.length_groups=1"),
        *("--validation-data", held_out, "--gin.Training.validation_examples=30"),
        *("--workdir", tmp_path / "run"),
    ]
    assert "has 10,000 characters" in command(*pretrain, status=2).err
    err = command(*pretrain, "--gin.Objective.min_characters=600").err
    assert "400 records gave 40 examples" in err
    assert "Validation: 30 examples" in err
    assert open_checkpoint(tmp_path / "run").about.model.block_size == 16


@pytest.mark.parametrize(
    ("stage", "rows", "shorter"),
    [("finetune", 2, (1024, 2048, 4096, 8192)), ("pretrain", 8, (512, 1024, 2048))],
)
def test_the_defaults_follow_from_the_blocks(stage, rows, shorter):
    config = parsing.load(["models/long_base.gin"], ["Data.files = 'unread'"])
    layout = resolve_run(stage, config, Site()).layout
    assert (layout.rows, layout.shorter_inputs, layout.pack) == (rows, shorter, False)
    assert layout.input_length == 2 * shorter[-1]


def test_decoding_takes_fewer_rows_of_longer_documents():
    lengths = [9000, 5, 1024, 1025, 2000, 4000, 3, 16384, 8]
    assert list(batches_by_length(lengths, 4, 4, 1)) == [
        *(([6, 1, 8, 2], 4), ([3, 4], 2), ([5], 1), ([0], 1), ([7], 1))
    ]
    assert [rows for _, rows in batches_by_length(lengths, 4, 4, 2)] == [4, 2, 2, 2]


def test_the_warning_of_cut_documents_points_to_the_guide(micro, caplog):
    summarizer = Summarizer(micro.pretrained, long_documents="cut", max_length=2, beam_size=1)
    for short, points in (0, True), (3, False):
        caplog.clear()
        summarizer.summarize(documents(2, sentences=(20, 30)) + ["The cat."] * short)
        assert "were cut" in caplog.text
        assert ("docs/long.md" in caplog.text) == points
