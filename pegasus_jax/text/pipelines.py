"""A SentencePiece model in the terms of `tokenizers`, the library that Transformers runs on."""

from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pegasus_jax.text.extras import AddedToken, Extras

END_SPACES = r"\A | \z"
_HIDDEN_NEWLINE = "\ufdd0"  # Unicode keeps it for a program's own use, and no rule changes it.


def make_normalizer(rules: bytes, has_newline: bool, extras: Extras) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(rules)] if rules else []
    if has_newline:
        # The rules would turn a newline into a space.
        steps.insert(0, normalizers.Replace(Regex(r"\r?\n"), _HIDDEN_NEWLINE))
        steps.append(normalizers.Replace(_HIDDEN_NEWLINE, "\n"))
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        if not extras.keeps_end_spaces:
            steps.append(normalizers.Replace(Regex(END_SPACES), ""))
    return normalizers.Sequence(steps)


def word_tokenizer(proto: Any, normalizer: normalizers.Normalizer) -> Tokenizer | None:
    """Splits each word as T5Tokenizer does. None if the model has options that it cannot follow.

    SentencePiece sums scores in fp32 over the whole text, and so splits a rare word otherwise.
    A first word is the start of one only if the text begins with a space.
    """
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    has_words = trainer.split_by_whitespace and not trainer.treat_whitespace_as_suffix
    has_usual_spaces = rules.add_dummy_prefix and rules.remove_extra_whitespaces
    if not (trainer.model_type == trainer.UNIGRAM and has_words and has_usual_spaces):
        return None
    pieces = [
        # No word holds a space, so no text yields such a piece.
        (f" {p.piece}" if p.type in (p.CONTROL, p.UNKNOWN, p.UNUSED) else p.piece, p.score)
        for p in proto.pieces
    ]
    tokenizer = Tokenizer(models.Unigram(pieces, trainer.unk_id, trainer.byte_fallback))
    spaces = normalizers.Replace(Regex(r"\s{2,}|[^\S ]"), " ")
    tokenizer.normalizer = normalizers.Sequence([normalizer, spaces, normalizers.Strip(left=False)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    return tokenizer


class TokenFinder:
    """Finds added tokens with the code that Transformers finds them with."""

    def __init__(self, added: tuple[AddedToken, ...], normalizer: normalizers.Normalizer) -> None:
        # To a model without pieces, all the text between two added tokens is one unknown token.
        self._tokenizer = Tokenizer(models.Unigram([(_HIDDEN_NEWLINE, 0)], 0))
        self._tokenizer.normalizer = normalizer
        self._tokenizer.add_tokens([each.for_tokenizers() for each in added])
        self._ids = {self._tokenizer.token_to_id(each.content): each.id for each in added}

    def split(self, text: str) -> list[int | str]:
        """The ids of the added tokens, and the normalized text around them."""
        found = self._tokenizer.encode(text)
        return [self._ids.get(*each) for each in zip(found.ids, found.tokens, strict=True)]
