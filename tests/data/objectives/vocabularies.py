"""A small vocabulary of each kind, for the objectives."""

import functools
import io

import sentencepiece
import tokenizers

from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary
from tests.texts import documents

TEXTS = [*documents(100), "summarize: Summary: tl;dr: 0123456789"]
T5_PIECES = 70


@functools.cache
def pegasus():
    return train_vocabulary(TEXTS, 80)


@functools.cache
def t5():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=(model := io.BytesIO()),
        vocab_size=T5_PIECES,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return Vocabulary(model.getvalue())


@functools.cache
def bart():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(TEXTS, 350, show_progress=False, special_tokens=special)
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return Vocabulary(tokenizer.to_str().encode())
