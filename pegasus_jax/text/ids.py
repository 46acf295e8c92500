"""Where vocabularies keep their special ids. In all of them, pad is 0 and end is 1."""

from typing import NamedTuple

PAD_ID = 0
END_ID = 1


class IdLayout(NamedTuple):
    """A vocabulary's `ids`."""

    opening: tuple[int, ...]  # What every text starts with: nothing, or BART's <s>.
    first_written: int  # Below it, decoding writes only the end id.
    unknown: int  # From it on, ids stand for text, unless they are a mask.
    first_plain: int  # MLM draws its random tokens from here on.
    newline: int | None  # None: a newline is read as a space.
    sentence_mask: int | None
    token_mask: int | None
    piece_offset: int = 0  # SentencePiece's piece p has the id p + this, from the unknown one on.
    sentinels: range = range(0)  # In order, for span corruption: ids that each stand for a span.


# Two masks and 101 reserved ids come before the pieces.
PEGASUS_IDS = IdLayout(
    opening=(),
    first_written=105,
    unknown=105,
    first_plain=107,
    newline=106,
    sentence_mask=2,
    token_mask=3,
    piece_offset=103,
    sentinels=range(4, 105),
)


def t5_ids(sentinels: range) -> IdLayout:
    """T5 has no masks, so its first and last sentinels serve."""
    return IdLayout(
        opening=(),
        first_written=2,
        unknown=2,
        first_plain=3,
        newline=None,
        sentence_mask=sentinels[0] if sentinels else None,
        token_mask=sentinels[-1] if sentinels else None,
        sentinels=sentinels,
    )
