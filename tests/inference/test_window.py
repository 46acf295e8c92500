"""The prefix, the end that is cut, and inherited decoding settings, against Transformers."""

import itertools
import json
import shutil

import numpy as np
import pytest
import seqio
import tensorflow as tf
import torch

import pegasus_jax
from pegasus_jax import Summarizer, UserError
from pegasus_jax.config import parsing
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.data.fingerprints import fingerprint
from pegasus_jax.inference import writer
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.store import lease
from pegasus_jax.studies.sweep.stages import Start
from tests.interop.barts import generate, load, save_small_bart
from tests.interop.foreign import update_json
from tests.jobs import metrics, run_job
from tests.texts import documents, pairs, read_rows, write_rows

PREFIX, LENGTH = "sum up: ", 64
SHORT, LONG = documents(3, sentences=(1, 2)), " ".join(documents(6))
TEXTS = [*SHORT, LONG]
THEIR_ID = np.array([1, 2, 0, *range(3, 500)])
LEAST = 14
CUT = "--long-documents", "cut"  # As Transformers does.


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = save_small_bart(tmp_path_factory.mktemp("bart"))
    update_json(folder / "generation_config.json", max_length=17)
    return folder


@pytest.fixture
def bart(plain, tmp_path, monkeypatch):
    """Makes a copy with other settings."""
    monkeypatch.setitem(lease.SETTLE_SECONDS, False, 0)
    monkeypatch.chdir(tmp_path)

    def make(name="bart", prefix=PREFIX, side="right", **generation):
        folder = shutil.copytree(plain, tmp_path / name)
        if "min_length" in generation:  # So that a summary ends as soon as it may.
            peer = load(folder)[1]
            peer.final_logits_bias[0, :3] = torch.tensor([-20, -20, 12])
            peer.save_pretrained(folder)
        task = {"summarization": {"prefix": prefix}}
        update_json(folder / "config.json", task_specific_params=task)
        update_json(folder / "tokenizer_config.json", truncation_side=side)
        update_json(folder / "generation_config.json", **generation)
        return folder

    return make


@pytest.fixture
def summarize(command, tmp_path):
    def run(folder, *flags, texts=TEXTS, status=0):
        file = write_rows(tmp_path / "texts.jsonl", texts)
        return command(
            "summarize", "--checkpoint", folder, file, "--json", *CUT, *flags, status=status
        )

    return run


def summaries(result):
    return [row["summary"] for row in result.json_lines]


def prefixed(texts, prefix=PREFIX):
    return [prefix + text for text in texts]


def expected_ids(folder, text, side="right"):
    tokenizer = load(folder)[0]
    ids = tokenizer(PREFIX + text).input_ids
    if len(ids) <= LENGTH or side == "right":
        return [*ids[:-1][: LENGTH - 1], ids[-1]]
    head = tokenizer(PREFIX.rstrip()).input_ids[:-1]
    return head + ids[len(head) - LENGTH :]


def examples_of(folder, *bindings, stage="finetune"):
    given = [f"Training.init_from = '{folder}'", f"Data.input_length = {LENGTH}", *bindings]
    given += ["Data.validation_share = 0", "Data.long_documents = 'cut'"]
    (task,) = resolve_run(stage, parsing.load([], given), Site()).tasks
    outcomes = list(task.one_pass("train", shuffle=False))
    inputs = [THEIR_ID[each.examples[0].inputs].tolist() for each in outcomes]
    return inputs, [task.document_of(each).strip() for each in outcomes]


def test_the_checkpoints_prefix_applies_once_and_a_flag_replaces_it(bart, summarize):
    folder = bart()
    expected = generate(folder, prefixed(TEXTS))
    done = summarize(folder, texts=[*TEXTS, *prefixed(TEXTS)])
    assert summaries(done) == expected * 2
    assert done.err.count(repr(PREFIX)) == 1
    assert "2 of 8 documents were cut to their first 64 tokens" in done.err
    for prefix in ("", "sum up:"):
        other = summarize(folder, "--prefix", prefix)
        assert summaries(other) == generate(folder, prefixed(TEXTS, prefix)) != expected
        assert ("gets the prefix" in other.err) == bool(prefix)
    assert Summarizer(folder, long_documents="cut").summarize(["", " \n", PREFIX]) == [""] * 3
    assert Summarizer(folder, prefix="", long_documents="cut").summarize(TEXTS) == generate(
        folder, TEXTS
    )


def test_likelihoods_have_the_prefix(bart):
    folder = bart()
    (tokenizer, peer), expected = load(folder), []
    labels = tokenizer("The cat", return_tensors="pt").input_ids
    for text in TEXTS:
        with torch.no_grad():
            loss = peer(torch.tensor([expected_ids(folder, text)]), labels=labels).loss
        expected.append(-loss.item() * labels.numel())
    found = Summarizer(folder, long_documents="cut").log_likelihood(TEXTS, ["The cat"] * 4)
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_prefix_that_cannot_be_used_is_refused(bart, summarize):
    folder = bart()
    assert "leaves no room" in summarize(folder, "--prefix", LONG, status=2).err
    with pytest.raises(UserError, match="leaves no room"):
        examples_of(folder, "Data.files = 'unread'", f"Data.prefix = {LONG!r}")
    with pytest.raises(UserError, match="The prefix is int"):
        Summarizer(folder, prefix=5)


def test_left_truncation_keeps_the_end(bart, summarize):
    folder = bart(prefix="", side="left")
    done = summarize(folder)
    assert summaries(done) == generate(folder, TEXTS)
    assert [row["truncated"] for row in done.json_lines] == [False, False, False, True]
    assert "cut to their last 64 tokens" in done.err
    right = summarize(folder, "--gin.Data.truncation_side='right'")
    assert summaries(right)[-1] != summaries(done)[-1]


@pytest.mark.slow
def test_hosts_share_the_inputs_and_their_cuts(bart, summarize, tmp_path):
    alone = summarize(folder := bart(side="left"))
    arguments = ["summarize", "--checkpoint", folder, tmp_path / "texts.jsonl", "--json", *CUT]
    first, _ = run_job(arguments, processes=2)
    assert summaries(first) == summaries(alone)
    assert [row["truncated"] for row in first.json_lines] == [False, False, False, True]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["files", "seqio"])
def test_training_has_the_same_inputs(bart, tmp_path, side, kind):
    folder, texts = bart(side=side), [*TEXTS, *prefixed(TEXTS)]
    rows = [{"document": text, "summary": "The cat"} for text in texts]
    data = f"Data.files = '{write_rows(tmp_path / 'a.jsonl', rows)}'"
    if kind == "seqio":
        steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
        data = register(f"with_text_{side}", texts, steps)
    inputs, seen = examples_of(folder, data)
    assert inputs == [expected_ids(folder, text, side) for text in TEXTS] * 2
    assert seen == TEXTS * 2


def register(name, texts, steps):
    def source(split, shuffle_files, seed=None):
        columns = {"inputs": texts, "targets": ["The cat"] * len(texts)}
        return tf.data.Dataset.from_tensor_slices(columns)

    seqio.TaskRegistry.add(
        name, seqio.FunctionDataSource(source, ["train"]), pegasus_jax.output_features(), steps
    )
    return f"Data.task = {name!r}"


@pytest.mark.parametrize("keeps_text", [False, True])
def test_a_task_that_alters_its_tokens_keeps_them(bart, keeps_text):
    def tokenize(dataset, output_features):
        dataset = seqio.preprocessors.tokenize(dataset, output_features, keeps_text)
        return dataset.map(lambda x: x | {"inputs": x["inputs"][:-1]})

    folder, text = bart(), SHORT[0]
    task = register(f"altered_{keeps_text}", [text, PREFIX + text], [tokenize])
    (bare, baked), seen = examples_of(folder, task)
    tokenizer = load(folder)[0]
    head = tokenizer(PREFIX.rstrip()).input_ids[:-1]
    assert bare == [*head, *tokenizer(text).input_ids[1:-2], 2]
    assert baked == [*tokenizer(PREFIX + text).input_ids[:-2], 2]
    assert all(each and text.startswith(each) for each in seen)


def test_gap_sentences_have_the_prefix_once(bart, tmp_path):
    folder, text = bart(), "The cat quits. The dog runs."
    file = write_rows(tmp_path / "a.jsonl", [text, PREFIX + text])
    given = f"Data.files = '{file}'", "Objective.strategy = 'lead'"
    inputs, _ = examples_of(folder, *given, stage="pretrain")
    shown = load(folder)[0].batch_decode(inputs)
    assert shown == ["<s>sum up:<mask> The dog runs.</s>"] * 2


def test_an_evaluation_shows_the_users_documents_and_keeps_to_its_prefix(bart, command, tmp_path):
    folder, texts = bart(), [*SHORT, PREFIX + LONG]
    file = write_rows(tmp_path / "a.jsonl", [{"document": x, "summary": "The cat"} for x in texts])
    arguments = ["evaluate", "--checkpoint", folder, "--data", file, "--out", "scores", *CUT]
    command(*arguments)
    rows = read_rows(tmp_path / "scores/predictions.jsonl")
    assert [row["document"] for row in rows] == TEXTS
    assert [row["prediction"] for row in rows] == generate(folder, prefixed(TEXTS))
    assert f"made with prefix {PREFIX!r}" in command(*arguments, "--prefix", "", status=2).err


def test_a_batch_job_keeps_to_its_prefix_and_its_rule_of_the_minimum(bart, summarize):
    folder, out = bart(min_length=LEAST), ("--out", "out.jsonl")
    summarize(folder, *out)
    for flag, value, cause in ("--prefix", "", "prefix"), ("--min-length", LEAST, "min_length_g"):
        assert f"made with {cause}" in summarize(folder, *out, flag, value, status=2).err
    assert "finished already" in summarize(folder, *out).err


def test_a_job_of_an_earlier_release_ends_with_a_firm_minimum(
    bart, summarize, monkeypatch, tmp_path
):
    folder, texts = bart(prefix="", min_length=LEAST), ["The cat", "A dog", "It"]
    flags = "--out", "out.jsonl", "--batch-size", 8
    with monkeypatch.context() as patched:
        decode, calls = writer.BatchDecoder.__call__, itertools.count()

        def dying(*arguments):
            if next(calls):
                raise KeyboardInterrupt
            return decode(*arguments)

        patched.setattr(writer.BatchDecoder, "__call__", dying)
        summarize(folder, *flags, "--min-length", LEAST, texts=texts * 6, status=130)
    record = json.loads((file := tmp_path / ".out.jsonl.job/job.json").read_text())
    del record["origin"]["settings"]["min_length_gives_way"]
    file.write_text(json.dumps(record))
    assert "8 of 18 rows are done" in summarize(folder, *flags, texts=texts * 6).err
    written = [row["summary"] for row in read_rows(tmp_path / "out.jsonl")]
    assert (
        written
        == generate(folder, texts) * 6
        != Summarizer(folder, long_documents="cut").summarize(texts) * 6
    )


def test_an_inherited_minimum_gives_way_to_a_short_document(bart, summarize):
    folder, texts = bart(min_length=LEAST), ["The cat", "A dog", "It", LONG]
    tokenizer = load(folder)[0]
    head = len(tokenizer(PREFIX.rstrip(), add_special_tokens=False).input_ids)
    expected = [
        generate(folder, [text], min_length=min(LEAST, len(tokenizer(text).input_ids) - head))[0]
        for text in prefixed(texts)
    ]
    firm = generate(folder, prefixed(texts))
    assert expected != firm
    done = summarize(folder, texts=texts)
    assert summaries(done) == expected
    assert "gave way for 3 of 4 documents" in done.err
    assert "--min-length" in done.err
    done = summarize(folder, "--min-length", LEAST, texts=texts)
    assert summaries(done) == firm
    assert "gave way" not in done.err
    summarizer = Summarizer(folder, long_documents="cut")
    assert summarizer.summarize(texts, min_length=LEAST) == firm
    assert summarizer.summarize(texts, alpha=1.0) == expected
    assert (
        Summarizer(folder, min_length=LEAST, long_documents="cut").summarize(texts, alpha=1.0)
        == firm
    )


def test_a_maximum_below_the_inherited_minimum_outranks_it(bart, summarize):
    folder = bart(min_length=LEAST)
    expected = generate(folder, prefixed([LONG]), max_length=7, min_length=6)
    assert summaries(summarize(folder, "--max-length", 6, texts=[LONG])) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder_repetition_penalty", 1.2),
        ("forced_bos_token_id", 7),
        ("forced_eos_token_id", 1),
        ("bad_words_ids", [[9]]),
        ("max_time", 5.0),
        ("suppress_tokens", [0, 150]),
        ("max_length", "long"),
        ("length_penalty", -1.0),
    ],
)
def test_what_decoding_cannot_follow_is_refused_only_there(
    bart, summarize, command, monkeypatch, tmp_path, key, value
):
    folder, cause = bart(**{key: value}), f"sets {key} to {value!r}"
    monkeypatch.setattr(writer, "load_weights", None)
    (tmp_path / "unread.jsonl").write_text("{")
    before = {*tmp_path.iterdir(), tmp_path / "texts.jsonl"}
    assert cause in summarize(folder, "--out", "out.jsonl", status=2).err
    evaluate = "evaluate", "--checkpoint", folder, "--data", "unread.jsonl", "--out", "scores"
    assert cause in command(*evaluate, status=2).err
    assert cause in command("import", folder, "--out", "imported", status=2).err
    assert set(tmp_path.iterdir()) == before
    assert cause in command("inspect", folder).out
    for more in ([], ["Calibration.candidates = 2", "Data.target_length = 8"]):
        given = [f"Training.init_from = '{folder}'", "Data.files = 'unread'", *more]
        resolve_run("finetune", parsing.load([], given), Site())


def test_a_flag_replaces_what_cannot_be_followed(bart, summarize):
    folder = bart(length_penalty=-1.0, forced_bos_token_id=7)
    assert "--no-force-start" in summarize(folder, "--alpha", 1, status=2).err
    expected = generate(folder, prefixed(TEXTS), forced_bos_token_id=None, length_penalty=1.0)
    assert summaries(summarize(folder, "--alpha", 1, "--no-force-start")) == expected


def test_models_that_read_differently_are_neither_averaged_nor_one_start_of_a_sweep(bart, command):
    folders = bart("a"), bart("b", prefix=""), bart("c", side="left")
    for other, name in zip(folders[1:], ("prefix", "truncation_side"), strict=True):
        assert name in command("average", folders[0], other, "--out", "mean", status=2).err
    assert len({Start({}, source=open_checkpoint(each)).digest for each in folders}) == 3


def test_a_loop_of_ones_own_stores_the_prefix_of_its_batches(bart, tmp_path):
    model = pegasus_jax.Model(folder := bart(bad_words_ids=[[9]]))
    batches = model.batches(8, files=write_rows(tmp_path / "a.jsonl", pairs(40)), prefix="tl: ")
    assert load(folder)[0].decode(THEIR_ID[next(batches)["inputs"][0]]).startswith("<s>tl: ")
    model.save(model.load_weights(), "own")
    about = open_checkpoint("own").about
    assert (about.prefix, about.unfollowed) == ("tl: ", {})


@pytest.mark.medium
def test_runs_inherit_and_store_how_documents_are_read(bart, command, tmp_path):
    rows = [row | {"document": PREFIX + row["document"]} for row in pairs(20)]
    quick = "--steps", 0, "--eval-every", 0
    source, corpus = (
        bart(side="left", max_time=5.0),
        write_rows(tmp_path / "c.jsonl", documents(20)),
    )
    command("pretrain", "--workdir", "pre", "--init-from", source, "--data", corpus, *quick)
    tune = "finetune", "--workdir", "tuned", "--data", write_rows(tmp_path / "a.jsonl", rows)
    assert repr(PREFIX) in command(*tune, "--init-from", "pre", "--long-documents=cut", *quick).err
    facts = command("inspect", "tuned", "--json").json
    assert (facts["prefix"], facts["truncation_side"]) == (PREFIX, "left")
    assert "unfollowed" not in facts
    known = open_checkpoint("tuned").about.documents
    assert len(known) == sum(fingerprint(row["document"]) in known for row in pairs(20)) > 0
    assert "is finished" in command(*tune).err
    assert "Data.prefix" in command(*tune, "--prefix", "", status=2).err


@pytest.mark.slow
def test_calibration_follows_the_prefix_and_an_inherited_minimum_gives_way(bart, command, tmp_path):
    folder, texts = bart(min_length=LEAST, bad_words_ids=[[9]]), ["The cat", "A dog", "It", *TEXTS]
    followed = bart("followed", min_length=LEAST)
    rows, held = (
        [
            {"document": x, "summary": y}
            for x, y in zip(own, Summarizer(followed).summarize(own), strict=True)
        ]
        for own in (texts, ["The dog", "A cat", "He"])
    )
    arguments = ["finetune", "--workdir", "run", "--data", write_rows(tmp_path / "a.jsonl", rows)]
    arguments += ["--validation-data", write_rows(tmp_path / "b.jsonl", held)]
    start = "--init-from", folder, "--candidates", 2, "--target-length", 12, "--steps", 1
    assert "of 12 tokens gave way" in command(*arguments, *start, "--learning-rate", 1e-6).err
    search = {"diversity": 1.0, "length_penalty": "paper", "alpha": 0.8, "max_length": 12}
    results = Summarizer(followed, n_best=2, **search).results(texts)
    assert [row["summaries"] for row in read_rows(tmp_path / "run/candidates.jsonl")] == [
        list(dict.fromkeys(each.summary for each in result.n_best)) for result in results
    ]

    # Its config.gin names the minimum, which goes on giving way.
    log = command(*arguments[:3], "--gin_file", "run/config.gin", "--steps", 2).err
    assert "scored again" not in log

    def rouge(**settings):
        written = Summarizer(followed, **settings).summarize(row["document"] for row in held)
        return pegasus_jax.score(written, [row["summary"] for row in held])["rouge1"]

    assert metrics(tmp_path / "run")[-1]["validation_rouge1"] == pytest.approx(rouge())
    assert rouge() != rouge(min_length=LEAST)
