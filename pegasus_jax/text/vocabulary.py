"""A SentencePiece model behind the PEGASUS id layout."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from pegasus_jax import paths
from pegasus_jax.errors import UserError, require
from pegasus_jax.text.ids import END_ID, PIECE_OFFSET, UNKNOWN_ID

FIRST_PIECES = ("<pad>", "</s>", "<unk>", "<n>")
_MAX_FILE_BYTES = 64 << 20
_REMEDY = "Make one with `pegasus-jax vocab`, or use the released spiece.model."


class Vocabulary:
    """Turns text into ids and back. No typed text yields a pad, end, mask or newline id."""

    def __init__(self, model: bytes, name: str = "The vocabulary") -> None:
        proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            proto.ParseFromString(model)
        except DecodeError as error:
            raise UserError(f"{name} is not a SentencePiece model. {_REMEDY}") from error
        first = tuple(piece.piece for piece in proto.pieces[:4])
        require(bool(first), f"{name} is not a SentencePiece model. {_REMEDY}")
        require(
            first == FIRST_PIECES and proto.pieces[3].type == proto.pieces[3].USER_DEFINED,
            f"{name} starts with the pieces {' '.join(first)}, but PEGASUS needs "
            f"{' '.join(FIRST_PIECES)}, the last as a user-defined symbol. {_REMEDY}",
        )
        # SentencePiece matches this piece before it normalizes. Spelled as a real newline, it
        # is produced by newlines alone, and decodes to one.
        proto.pieces[3].piece = "\n"

        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()
        self.size = len(proto.pieces) + PIECE_OFFSET
        self.newline_model: bytes = proto.SerializeToString()
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.newline_model)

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
        return Vocabulary, (self.model,)

    def __str__(self) -> str:
        return f"{self.size:,} ids, SHA-256 {self.digest[:12]}"

    def encode(self, text: str) -> list[int]:
        """The text's ids, without an end id."""
        return self.encode_all([text])[0].tolist()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes in one call, during which other Python threads run."""
        lines = [text.replace("\r\n", "\n") for text in texts]
        encoded = self._processor.encode(lines, return_type="numpy", num_threads=1) if lines else []
        return [pieces + PIECE_OFFSET for pieces in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first end id. Pad, mask and reserved ids are left out."""
        pieces = []
        for token in ids:
            if token == END_ID:
                break
            if token >= UNKNOWN_ID:
                pieces.append(int(token) - PIECE_OFFSET)
        return self._processor.decode(pieces)

    def lost_characters(self, text: str) -> str:
        """The characters of the normalized text that become the unknown id."""
        pieces = self._processor.encode(text, return_type=str)
        unknown = self._processor.unk_id()
        return "".join(piece for piece in pieces if self._processor.piece_to_id(piece) == unknown)


def cut_and_end(ids: np.ndarray, length: int) -> np.ndarray:
    """At most `length` ids, the last of which is the end id."""
    return np.append(ids[: length - 1], END_ID).astype(np.int32)
