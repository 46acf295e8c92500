"""Tasks as T5X's users write them, with SeqIO's own vocabulary and nothing of ours."""

import json

import pytest
import seqio
import tensorflow as tf
import transformers
from sentencepiece import sentencepiece_model_pb2

from pegasus_jax.config import parsing
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.loading.opening import open_checkpoint
from tests.interop.foreign import copy_without, update_json
from tests.interop.t5s import random_t5
from tests.interop.test_t5_vocabulary import saved, t5_pieces
from tests.texts import pairs, read_rows

ROWS = pairs(12)
SHORT = ("--steps", 2, "--batch-size", 8, "--input-length", 48, "--target-length", 16)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    saved(folder, t5_pieces(), model_max_length=64).save_pretrained(folder)
    random_t5("t5", 198).save_pretrained(folder)
    return folder


@pytest.fixture
def register(tmp_path):
    lines = tmp_path / "pairs.tsv"
    lines.write_text("".join(f"{' '.join(r['document'].split())}\t{r['summary']}\n" for r in ROWS))

    @seqio.map_over_dataset
    def to_pair(line):
        cells = tf.strings.split(line, "\t")
        return {"inputs": "shorten: " + cells[0], "targets": cells[1]}

    @seqio.map_over_dataset
    def hide_a_span(example, output_features):
        sentinel, ids = [output_features["inputs"].vocabulary.vocab_size - 1], example["inputs"]
        inputs, targets = [ids[:6], sentinel, ids[9:]], [sentinel, ids[6:9]]
        return {"inputs": tf.concat(inputs, 0), "targets": tf.concat(targets, 0)}

    def add(file, denoises=False, **options):
        feature = seqio.Feature(seqio.SentencePieceVocabulary(str(file), **options))
        seqio.TaskRegistry.add(
            "t5x",
            seqio.TextLineDataSource(dict.fromkeys(("train", "test"), str(lines))),
            {"inputs": feature, "targets": feature},
            [
                to_pair,
                seqio.preprocessors.tokenize,
                seqio.CacheDatasetPlaceholder(),
                *[hide_a_span] * denoises,
                seqio.preprocessors.append_eos_after_trim,
            ],
            metric_fns=[lambda targets, predictions: {"scored": len(targets)}],
        )

    yield add
    seqio.TaskRegistry.remove("t5x")


def test_it_is_fine_tuned_and_evaluated_from_a_tokenizer_json(t5, register, command, tmp_path):
    model = copy_without(t5, tmp_path / "model", "spiece.model")
    update_json(model / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    register(t5 / "spiece.model", extra_ids=100)
    command(
        "finetune", "--workdir", tmp_path / "run", "--task", "t5x", "--init-from", model, *SHORT
    )
    result = command(
        *("evaluate", "--checkpoint", tmp_path / "run", "--task", "t5x", "--json"),
        *("--allow-trained", "--out", tmp_path / "scores"),
    )
    assert f'"scored": {len(ROWS)}' in json.dumps(json.loads(result.out))
    written = read_rows(tmp_path / "scores" / "predictions.jsonl")
    assert [row["reference"] for row in written] == [row["summary"] for row in ROWS]


def test_it_supplies_the_vocabulary_of_a_new_model(t5, register, command, tmp_path):
    register(t5 / "spiece.model", denoises=True, extra_ids=100)
    sizes = {
        "hidden_size": 16,
        "ffn_size": 16,
        "heads": 2,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    model = [f"--gin.Model.{key}={value!r}" for key, value in (sizes | {"family": "t5"}).items()]
    command("pretrain", "--workdir", tmp_path / "run", "--task", "t5x", *model, *SHORT)
    about = open_checkpoint(tmp_path / "run").about
    assert about.vocabulary.model == (t5 / "spiece.model").read_bytes()
    assert about.model.vocab_size == 170


@pytest.mark.parametrize(("stage", "start"), [("pretrain", "shorten"), ("finetune", "tell: sh")])
def test_its_own_objective_gets_no_prefix(t5, register, tmp_path, stage, start):
    model = copy_without(t5, tmp_path / "model")
    update_json(model / "config.json", prefix="tell: ")
    register(t5 / "spiece.model", extra_ids=100)
    config = parsing.load([], ["Data.task = 't5x'", f"Training.init_from = '{model}'"])
    run = resolve_run(stage, config, Site())
    (example,) = next(run.tasks[0].one_pass("train", shuffle=False)).examples
    expected = run.vocabulary.encode(start)[:-1]
    assert example.inputs[: len(expected)].tolist() == expected
    assert run.config.data.prefix == "tell: "  # For the stages that follow.


@pytest.mark.parametrize(("prefix", "kept"), [("shorten: ", "shorten: "), ("tell: ", "")])
def test_a_prefix_that_it_lacks_is_dropped(t5, register, command, tmp_path, prefix, kept):
    model = copy_without(t5, tmp_path / "model")
    update_json(model / "config.json", prefix=prefix)
    register(t5 / "spiece.model", extra_ids=100)
    run = "finetune", "--workdir", tmp_path / "run", "--task", "t5x", "--init-from", model
    command(*run, *SHORT, "--steps", 0)
    assert open_checkpoint(tmp_path / "run").about.prefix == kept


def test_it_needs_no_extra_ids(t5, register, command):
    register(t5 / "spiece.model")
    (shown,) = command("preview", "--task", "t5x", "--json", "--limit", 1).json_lines
    assert shown["targets"] in [row["summary"] for row in ROWS]


NO_PREFIX = sentencepiece_model_pb2.NormalizerSpec(add_dummy_prefix=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_ids": 50}, "extra_ids=50"),
        ({"extra_ids": 100, "reverse_extra_ids": False}, "reverse_extra_ids"),
        ({"normalizer_spec_overrides": NO_PREFIX}, "normalizer_spec_overrides"),
    ],
)
def test_options_that_change_ids_are_refused(t5, register, command, options, message):
    register(t5 / "spiece.model", **options)
    assert message in command("preview", "--task", "t5x", status=2).err


def test_another_file_is_refused(t5, register, command, tmp_path):
    (tmp_path / "other.model").write_bytes(t5_pieces(60))
    register(tmp_path / "other.model", extra_ids=100)
    result = command("evaluate", "--checkpoint", t5, "--task", "t5x", status=2)
    assert "other pieces or rules" in result.err


def test_added_tokens_that_it_cannot_know_are_refused(t5, register, command, tmp_path):
    model = copy_without(t5, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.save_pretrained(model)
    register(t5 / "spiece.model", extra_ids=100)
    assert "<turn>" in command("evaluate", "--checkpoint", model, "--task", "t5x", status=2).err
