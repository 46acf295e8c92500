"""Gap sentences under T5's ids, and after a prefix under each kind of vocabulary."""

import numpy as np
import pytest
import sentencepiece

from pegasus_jax import UserError
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from tests.data.objectives.vocabularies import T5_PIECES, bart, pegasus, t5
from tests.texts import documents

EXTRA_ID_0, EXTRA_ID_99 = T5_PIECES + 99, T5_PIECES
each_kind = pytest.mark.parametrize("kind", [pegasus, t5, bart])
each_prefix = pytest.mark.parametrize("prefix", ["summarize: ", "tl;dr:", "Summary:\n", "Th"])


def make(kind, texts, prefix="", lengths=(512, 256), **options):
    maker = ExampleMaker(ObjectiveConfig(**options), kind(), "en", *lengths, prefix=prefix)
    return maker(texts, range(len(texts)))


def test_each_gap_of_t5_is_its_first_sentinel_and_the_target_is_plain():
    a, b, c, d = "The cat finds the dog.", "The storm quits.", "The cat finds it.", "Dogs jump."
    (example,) = make(t5, [f"{a}\n{b}\n\n{c} {d}"], gap_ratio=0.5)
    encode = sentencepiece.SentencePieceProcessor(model_proto=t5().model).encode
    assert example.inputs.tolist() == [EXTRA_ID_0, *encode(b), EXTRA_ID_0, *encode(d), 1]
    assert example.targets.tolist() == [*encode(f"{a} {c}"), 1]


def test_masked_tokens_of_t5_are_text_and_their_random_stand_ins_are_pieces():
    made = make(t5, documents(300), mlm_rate=0.5)
    inputs = np.concatenate([each.inputs for each in made])
    originals = np.concatenate([each.mlm_targets for each in made])
    assert set(inputs[originals > 0]) == {*range(3, T5_PIECES), EXTRA_ID_99}
    assert set(originals) <= {0, *range(3, T5_PIECES)}
    assert (inputs == EXTRA_ID_0).sum() == sum(len(each.gaps.masked) for each in made)


@each_kind
@each_prefix
def test_an_input_without_masks_has_the_ids_of_prefix_and_text(kind, prefix):
    texts = [*documents(20), "e cat quits. The dog moves."]
    made, plain = (make(kind, texts, each, unmasked_share=1.0) for each in (prefix, ""))
    for text, example, other in zip(texts, made, plain, strict=True):
        assert example.inputs.tolist() == [*kind().encode(prefix + text), 1]
        assert example.targets.tolist() == other.targets.tolist()


@each_kind
def test_a_gap_may_follow_the_prefix_and_masked_tokens_spare_it(kind):
    start = [*kind().encode("summarize:"), kind().ids.sentence_mask]
    for example in make(kind, documents(20), "summarize: ", strategy="lead", mlm_rate=1.0):
        assert example.inputs[: len(start)].tolist() == start
        assert not example.mlm_targets[: len(start)].any()
        assert example.mlm_targets.any()


@each_kind
@each_prefix
def test_windows_leave_room_for_the_prefix(kind, prefix):
    texts = documents(10, sentences=(2, 30))
    made = make(kind, texts, prefix, (40, 40), long_documents="window", unmasked_share=0.7)
    assert not any(each.inputs_cut or each.targets_cut for each in made)
    for index, text in enumerate(texts):
        parts = [[s.text for s in each.gaps.sentences] for each in made if each.document == index]
        # A lone last sentence may share the one before it.
        joined = ("".join(map("".join, [*parts[:-1], parts[-1][skip:]])) for skip in (0, 1))
        assert "".join(text.split()) in ("".join(each.split()) for each in joined)


def test_a_prefix_is_not_text_enough_for_an_input():
    text = "The cat quits. The dog moves. The storm follows. The bird jumps."
    length = len(t5().encode("summarize:")) + 3
    assert make(t5, [text], "summarize: ", (length, 64), strategy="lead", gap_ratio=0.25)
    assert not make(t5, [text], "summarize: ", (length, 64), strategy="lead", gap_ratio=0.5)
    with pytest.raises(UserError, match="Shorten --prefix"):
        make(t5, [text], "summarize: ", (length - 1, 64))


@pytest.mark.parametrize(
    "options", [{"strategy": None, "mlm_rate": 0.15}, {"strategy": "span_corruption"}]
)
def test_other_objectives_take_no_prefix(options):
    given, plain = (make(t5, documents(5), each, **options) for each in ("summarize: ", ""))
    assert [each.inputs.tolist() for each in given] == [each.inputs.tolist() for each in plain]
