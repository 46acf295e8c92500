"""Text to ids and back: the SentencePiece models of PEGASUS and T5, and BART's byte-level BPE."""

import codecs
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from pegasus_jax.errors import UserError, require
from pegasus_jax.runtime import paths
from pegasus_jax.text.ids import END_ID, PEGASUS_IDS, IdLayout, t5_ids

FIRST_PIECES = ("<pad>", "</s>", "<unk>", "<n>")
FIRST_TOKENS, MASK_TOKEN = ("<s>", "<pad>", "</s>", "<unk>"), "<mask>"
_END = np.array([END_ID], np.int32)
_MAX_FILE_BYTES = 64 << 20
_REMEDY = "Make one with `pegasus-jax vocab`, or use a released spiece.model or tokenizer.json."


class Vocabulary:
    """Turns text into ids and back. No typed text yields a pad, end, opening or mask id.

    As with `pathlib.Path`, calling this class gives the subclass that suits the file's content.
    """

    kind: str  # As a family names it.
    file_name: ClassVar[str]  # In a checkpoint.
    size: int
    ids: IdLayout
    before_text: str  # What the first word is encoded as following: a space, or nothing.

    def __new__(cls, model: bytes, name: str = "") -> "Vocabulary":
        is_json = model.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
        found = TokenizersVocabulary if is_json else SentencePieceVocabulary
        return super().__new__(found if cls is Vocabulary else cls)

    def __init__(self, model: bytes, name: str = "") -> None:
        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()

    @classmethod
    def load(cls, path: paths.PathLike) -> "Vocabulary":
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

    def encode(self, text: str) -> list[int]:
        """The text's ids, with the opening id if there is one, and without an end id."""
        return self.encode_all([text])[0].tolist()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes in one call, during which other Python threads run. No text gives no ids."""
        return self._encode([text.replace("\r\n", "\n") for text in texts]) if texts else []

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first end id. Ids that stand for no text are left out."""
        return self._decode([int(each) for each in itertools.takewhile(_is_not_end, ids)])

    def encode_parts(self, parts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        """The ids that each separator and the text after it have within a longer text."""
        raise NotImplementedError

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def _decode(self, ids: list[int]) -> str:
        raise NotImplementedError


class SentencePieceVocabulary(Vocabulary):
    file_name, before_text = "spiece.model", " "

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        super().__init__(model)
        proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            proto.ParseFromString(model)
        except DecodeError as error:
            raise UserError(f"{name} is not a SentencePiece model. {_REMEDY}") from error
        first = tuple(piece.piece for piece in proto.pieces[:4])
        require(bool(first), f"{name} is not a SentencePiece model. {_REMEDY}")
        require(
            first[:3] == FIRST_PIECES[:3],
            f"{name} starts with the pieces {' '.join(first)}, but PEGASUS needs "
            f"{' '.join(FIRST_PIECES)}, and T5 the first three of them. {_REMEDY}",
        )
        if first == FIRST_PIECES:
            self.kind, self.ids = "pegasus", PEGASUS_IDS
            # SentencePiece matches this piece before it normalizes. Spelled as a real newline, it
            # is produced by newlines alone, and decodes to one.
            proto.pieces[3].piece = "\n"
            self.size = len(proto.pieces) + self.ids.piece_offset
        else:
            self.size = len(proto.pieces) + 100
            self.kind, self.ids = "t5", t5_ids(range(self.size - 1, len(proto.pieces) - 1, -1))
        self.newline_model: bytes = proto.SerializeToString()
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.newline_model)

    def encode_parts(self, parts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        if self.ids.newline is None:
            return self.encode_all([text for _, text in parts])
        # SentencePiece puts a space before every text. Where none belongs, a leading newline
        # takes it, and both are cut off again.
        texts = [text if before == " " else f"\n{before}{text}" for before, text in parts]
        return [
            ids[0 if before == " " else 1 if ids[0] == self.ids.newline else 2 :]
            for (before, _), ids in zip(parts, self.encode_all(texts), strict=True)
        ]

    def spelling(self, text: str) -> str:
        """How the text is normalized in the middle of a line."""
        normalized = self._processor.normalize(f"0{text}0").replace("\u2581", " ")
        return normalized.strip(" ")[1:-1]

    def lost_characters(self, text: str) -> str:
        """The characters of the normalized text that become the unknown id."""
        pieces = self._processor.encode(text, return_type=str)
        unknown = self._processor.unk_id()
        return "".join(piece for piece in pieces if self._processor.piece_to_id(piece) == unknown)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._processor.encode(texts, return_type="numpy", num_threads=1)
        return [pieces + self.ids.piece_offset for pieces in encoded]

    def _decode(self, ids: list[int]) -> str:
        offset, first = self.ids.piece_offset, self.ids.unknown + (self.kind == "t5")
        end = len(self._processor) + offset
        return self._processor.decode([each - offset for each in ids if first <= each < end])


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
        self._silent = {*range(len(FIRST_TOKENS)), *(i for i in added if added[i].special)}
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
        return self._tokenizer.decode([i for i in ids if i >= 0 and i not in self._silent])


def _require_bart(tokenizer: tokenizers.Tokenizer, name: str) -> None:
    remedy = "For PEGASUS, give its spiece.model."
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


def cut_and_end(ids: np.ndarray, length: int) -> np.ndarray:
    """At most `length` ids, the last of which is the end id."""
    return np.concatenate([ids[: length - 1], _END], dtype=np.int32, casting="unsafe")
