"""The PEGASUS id layout: pad, end, two masks, 101 reserved ids, then the other pieces."""

PAD_ID = 0
END_ID = 1
SENTENCE_MASK_ID = 2
TOKEN_MASK_ID = 3

PIECE_OFFSET = 103  # SentencePiece's piece p is id p + 103, from piece 2 on.
UNKNOWN_ID = 2 + PIECE_OFFSET
NEWLINE_ID = 3 + PIECE_OFFSET
