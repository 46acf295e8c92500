"""Text to ids and back: the SentencePiece models of PEGASUS and T5, and BART's byte-level BPE."""

import codecs
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from pegasus_jax.errors import UserError, require
from pegasus_jax.runtime import paths
from pegasus_jax.text.extras import SENTINEL, Extras, find_sentinels
from pegasus_jax.text.ids import END_ID, PEGASUS_IDS, IdLayout, t5_ids
from pegasus_jax.text.pipelines import TokenFinder, make_normalizer, word_tokenizer

PieceModel: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
FIRST_PIECES = ("<pad>", "</s>", "<unk>", "<n>")
FIRST_TOKENS, MASK_TOKEN = ("<s>", "<pad>", "</s>", "<unk>"), "<mask>"
USUAL_SENTINELS = 100
_T5_DECODER = tokenizers.decoders.Sequence(
    [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
)
# Transformers' clean-up takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_END = np.array([END_ID], np.int32)
_MAX_FILE_BYTES = 64 << 20
_REMEDY = "Make one with `pegasus-jax vocab`, or use a released spiece.model or tokenizer.json."


class Vocabulary:
    """Turns text into ids and back. No typed text yields a pad, end, opening, mask or sentinel id.

    As with `pathlib.Path`, calling this class gives the subclass that suits the file's content.
    """

    kind: str  # As a family names it.
    file_name: ClassVar[str]  # In a checkpoint.
    size: int
    ids: IdLayout
    before_text: str  # What the first word is encoded as following: a space, or nothing.
    _silent: set[int]  # The ids from the unknown one on that stand for no text.

    def __new__(cls, model: bytes, name: str = "") -> "Vocabulary":
        is_json = model.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
        found = TokenizersVocabulary if is_json else SentencePieceVocabulary
        return super().__new__(found if cls is Vocabulary else cls)

    def __init__(self, model: bytes, name: str = "") -> None:
        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()

    @classmethod
    def load(cls, path: paths.PathLike) -> Self:
        file = paths.as_path(path)
        require(
            paths.exists(file) and not file.is_dir(),
            f"There is no vocabulary file {path}. {_REMEDY}",
        )
        require(
            file.stat().length <= _MAX_FILE_BYTES,
            f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a vocabulary. {_REMEDY}",
        )
        return cls(file.read_bytes(), str(path))

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.model,)

    def __str__(self) -> str:
        return f"{self.size:,} ids, SHA-256 {self.digest[:12]}"

    def encodes_like(self, other: "Vocabulary") -> bool:
        """Whether both give every text the same ids. Their files may differ all the same."""
        return self.digest == other.digest or self._rules() == other._rules()

    def encode(self, text: str) -> list[int]:
        """The text's ids, with the opening id if there is one, and without an end id."""
        return self.encode_all([text])[0].tolist()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes in one call, during which other Python threads run. No text gives no ids."""
        return self._encode([text.replace("\r\n", "\n") for text in texts]) if texts else []

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first end id. Ids that stand for no text are left out."""
        written = map(int, itertools.takewhile(_is_not_end, ids))
        first, silent = self.ids.unknown, self._silent
        return self._decode([i for i in written if first <= i < self.size and i not in silent])

    def encode_parts(self, parts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """The ids that each separator and the text after it have within a longer text."""
        raise NotImplementedError

    def _rules(self) -> object:
        """All that decides a text's ids."""
        return self.digest

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def _decode(self, ids: list[int]) -> str:
        raise NotImplementedError


class SentencePieceVocabulary(Vocabulary):
    """A spiece.model. It is PEGASUS's if it has a piece for newlines, and otherwise T5's."""

    file_name, before_text = "spiece.model", " "

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        super().__init__(model)
        try:
            self._read(PieceModel.FromString(model), name)
        except (DecodeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"{name} is not a SentencePiece model. {_REMEDY}") from error

    def _read(self, proto: Any, name: str) -> None:
        first = tuple(piece.piece for piece in proto.pieces[:4])
        require(bool(first), f"{name} is not a SentencePiece model. {_REMEDY}")
        has_newline = first == FIRST_PIECES
        require(
            first[:3] == FIRST_PIECES[:3]
            and (not has_newline or proto.pieces[3].type == PieceModel.SentencePiece.USER_DEFINED),
            f"{name} starts with the pieces {' '.join(first)}, but PEGASUS needs "
            f"{' '.join(FIRST_PIECES)}, the last as a user-defined symbol, and T5 the first "
            f"three. {_REMEDY}",
        )
        stored, count = Extras.stored_in(proto), len(proto.pieces)
        if has_newline:
            # SentencePiece matches this piece before it normalizes. Spelled as a real newline, it
            # is produced by newlines alone, and decodes to one.
            proto.pieces[3].piece = "\n"
            self.extras = stored or Extras()
            self.kind, self.ids, self._silent = "pegasus", PEGASUS_IDS, set()
        else:
            own = find_sentinels(enumerate(piece.piece for piece in proto.pieces))
            self.extras = stored or Extras(own or sentinels_after(count, USUAL_SENTINELS))
            self.kind, self.ids = "t5", t5_ids(self.extras.sentinels)
            for index in own:  # No text yields a control piece.
                proto.pieces[index].type = PieceModel.SentencePiece.CONTROL
            controls = (i for i, piece in enumerate(proto.pieces) if piece.type == piece.CONTROL)
            self._silent = {self.ids.unknown, *self.ids.sentinels, *controls}

        rules, added = proto.normalizer_spec.precompiled_charsmap, self.extras.added
        self.normalizer = make_normalizer(rules, has_newline, self.extras)
        self._finder = TokenFinder(added, self.normalizer)
        self._added = {
            each.id: self.normalizer.normalize_str(each.content)
            if each.normalized
            else each.content
            for each in added
        }
        self._silent |= {each.id for each in added if each.special}
        self.pieces_end = count + self.ids.piece_offset  # The id after the last piece's.
        self.size = 1 + max(self.pieces_end - 1, *self.ids.sentinels, *self._added, 0)
        self.newline_model: bytes = proto.SerializeToString()  # As it is used.
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.newline_model)
        self._words = None if has_newline else word_tokenizer(proto, self.normalizer)

    def with_extras(self, extras: Extras) -> "SentencePieceVocabulary":
        return self if extras == self.extras else type(self)(self.model + extras.as_field())

    def encode_parts(self, parts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        parts = [(before, text.replace("\r\n", "\n")) for before, text in parts]
        return self._encode_parts(parts) if parts else []

    def spelling(self, text: str) -> str:
        """How the text is normalized in the middle of a line."""
        normalized = self._processor.normalize(f"0{text}0").replace("\u2581", " ")
        return normalized.strip(" ")[1:-1]

    def lost_characters(self, text: str) -> str:
        """The characters of the normalized text that become the unknown id."""
        pieces = self._processor.encode(text, return_type=str)
        unknown = self._processor.unk_id()
        return "".join(piece for piece in pieces if self._processor.piece_to_id(piece) == unknown)

    def _rules(self) -> object:
        proto = PieceModel.FromString(self.newline_model)
        trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
        pieces = [
            (index, each.piece, each.type, each.score if each.type == each.NORMAL else 0)
            for index, each in enumerate(proto.pieces)
            if not SENTINEL.fullmatch(each.piece)
        ]
        return (
            (pieces, trainer.model_type, trainer.treat_whitespace_as_suffix),
            (normalizer.precompiled_charsmap, normalizer.escape_whitespaces),
            (normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces),
            (self.extras.added, self.extras.keeps_end_spaces),
        )

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        return self._encode_parts([(" ", text) for text in texts])

    def _encode_parts(self, parts: list[tuple[str, str]]) -> list[np.ndarray]:
        if self._added:
            return [self._with_added_tokens(*part) for part in parts]
        return self._as_pieces(parts)

    def _with_added_tokens(self, before: str, text: str) -> np.ndarray:
        found = self._finder.split(text if before == " " else before + text)
        if all(isinstance(each, str) for each in found):
            return self._as_pieces([(before, text)])[0]
        has_newline = self.ids.newline is not None
        is_joined = before != " " if has_newline else not before
        ids: list[int] = []
        for place, each in enumerate(found):
            if isinstance(each, int):
                ids.append(each)
                continue
            # In Transformers a word begins after every added token.
            ids.extend(self._as_pieces([("" if is_joined and not place else " ", each)])[0])
            # And before one, PEGASUS's tokenizers keep a space.
            if has_newline and each.endswith(" ") and place + 1 < len(found):
                ids.append(self._processor.piece_to_id("\u2581") + self.ids.piece_offset)
        return np.array(ids, np.int32)

    def _as_pieces(self, parts: list[tuple[str, str]]) -> list[np.ndarray]:
        """SentencePiece puts a space before every text, which not every separator calls for."""
        if self._words:
            texts = [f" {text}" if before else text for before, text in parts]
            return [np.array(each.ids, np.int32) for each in self._words.encode_batch_fast(texts)]
        if self.ids.newline is None:
            rows = ((self._processor if b else self._unspaced).encode(text) for b, text in parts)
            return [np.array(each, np.int32) for each in rows]
        # A leading newline takes the space, and both are cut off again.
        texts = [text if before == " " else f"\n{before}{text}" for before, text in parts]
        pieces = self._processor.encode(texts, return_type="numpy", num_threads=1)
        encoded = (each + self.ids.piece_offset for each in pieces)
        return [
            ids[0 if before == " " else 1 if ids[0] == self.ids.newline else 2 :]
            for (before, _), ids in zip(parts, encoded, strict=True)
        ]

    @functools.cached_property
    def _unspaced(self) -> sentencepiece.SentencePieceProcessor:
        proto = PieceModel.FromString(self.newline_model)
        proto.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    def _decode(self, ids: list[int]) -> str:
        piece_of, offset = self._processor.id_to_piece, self.ids.piece_offset
        tokens = [self._added[i] if i in self._added else piece_of(i - offset) for i in ids]
        text = (_T5_DECODER if self.kind == "t5" else self._processor).decode(tokens)
        for spaced in _SPACED if self.extras.cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text


class TokenizersVocabulary(Vocabulary):
    """A tokenizer.json with BART's ids, of which the first three change places."""

    kind, file_name = "bart", "tokenizer.json"

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        super().__init__(model)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
        except Exception as error:  # The library raises Exception itself.
            raise UserError(f"{name} is not a tokenizer.json: {error}. {_REMEDY}") from error
        # A file that was saved after training often holds that training's settings.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        _require_bart(tokenizer, name)
        tokenizer.model.dropout = None
        self.before_text = " " if tokenizer.pre_tokenizer.add_prefix_space else ""
        tokenizer.pre_tokenizer.add_prefix_space = False

        added = tokenizer.get_added_tokens_decoder()
        self._silent = {FIRST_TOKENS.index("<unk>"), *(i for i in added if added[i].special)}
        # Control tokens that are typed stay text. Any others were added in order to be typed.
        for token in added.values():
            token.special = token.content in (*FIRST_TOKENS, MASK_TOKEN)
        self._tokenizer = _with_added_tokens(tokenizer, added)

        self.size = tokenizer.get_vocab_size()
        mask = tokenizer.token_to_id(MASK_TOKEN)
        self.ids = IdLayout(
            opening=(2,),
            first_written=2,
            unknown=3,
            first_plain=len(FIRST_TOKENS),
            newline=int(self._encode_bare(["\n"])[0][0]),
            sentence_mask=mask,
            token_mask=mask,
        )

    def encode_parts(self, parts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        return self._encode_bare([(before + text).replace("\r\n", "\n") for before, text in parts])

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        spaced = [t if t[:1] in ("", " ") else self.before_text + t for t in texts]
        opening = np.array(self.ids.opening, np.int32)
        return [np.append(opening, ids) if len(ids) else ids for ids in self._encode_bare(spaced)]

    def _encode_bare(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)


def _require_bart(tokenizer: tokenizers.Tokenizer, name: str) -> None:
    remedy = "For PEGASUS or T5, give its spiece.model."
    require(
        isinstance(tokenizer.model, tokenizers.models.BPE)
        and isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        and tokenizer.token_to_id("\u010a") is not None,  # The byte of a newline.
        f"{name} is not byte-level BPE, as BART's is, and no other kind is read. {remedy}",
    )
    first = tuple(tokenizer.id_to_token(index) for index in range(len(FIRST_TOKENS)))
    require(
        first == FIRST_TOKENS,
        f"{name} starts with the tokens {first}, but BART's are {FIRST_TOKENS}. Use a tokenizer "
        "that has BART's ids.",
    )
    require(
        tokenizer.encode("").tokens == ["<s>", "</s>"],
        f"{name} does not put <s> before a text and </s> after it, as BART's does. Load it as a "
        "BartTokenizer in Transformers, and save it again.",
    )


def _with_added_tokens(
    tokenizer: tokenizers.Tokenizer, added: dict[int, tokenizers.AddedToken]
) -> tokenizers.Tokenizer:
    """A copy that finds only those tokens in a text that are not special."""
    copy = tokenizers.Tokenizer(tokenizer.model)
    copy.normalizer, copy.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    copy.decoder = tokenizers.decoders.ByteLevel()
    copy.add_tokens([added[index] for index in sorted(added)])
    copy.encode_special_tokens = True
    return copy


def _is_not_end(token: int) -> bool:
    return token != END_ID


def sentinels_after(pieces: int, count: int) -> range:
    """T5 numbers them from the last id down."""
    return range(pieces + count - 1, pieces - 1, -1)


def cut_and_end(ids: np.ndarray, length: int) -> np.ndarray:
    """At most `length` ids, the last of which is the end id."""
    return np.concatenate([ids[: length - 1], _END], dtype=np.int32, casting="unsafe")
