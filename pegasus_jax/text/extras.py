"""What Transformers' tokenizer files add to a SentencePiece model, kept inside that model."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import tokenizers
from google.protobuf import unknown_fields, wrappers_pb2

SENTINEL = re.compile("\u2581?<extra_id_\\d+>")  # With the space in mT5's pieces, and in SeqIO's.
# SentencePiece leaves the fields from 200 on to others, and passes over them.
_FIELD, _FIELD_TAG = 1912, b"\xc2\x77"


class AddedToken(NamedTuple):
    """As a tokenizer.json lists it."""

    id: int
    content: str
    special: bool = False  # It is left out of decoded text.
    normalized: bool = False  # It is looked for in the normalized text.
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    def for_tokenizers(self) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(**{key: getattr(self, key) for key in self._fields[1:]})


@dataclasses.dataclass(frozen=True)
class Extras:
    sentinels: range = range(0)  # T5's.
    added: tuple[AddedToken, ...] = ()
    keeps_end_spaces: bool = False  # Beside an added token, as PegasusTokenizer does.
    cleans_up: bool = False  # Transformers' clean_up_tokenization_spaces.

    @classmethod
    def stored_in(cls, proto: Any) -> "Extras | None":
        fields = unknown_fields.UnknownFieldSet(proto)
        stored = [each.data for each in fields if each.field_number == _FIELD]
        if not stored:
            return None
        facts = json.loads(stored[-1])
        facts["sentinels"] = range(*facts["sentinels"])
        return cls(**facts | {"added": tuple(AddedToken(*each) for each in facts["added"])})

    def as_field(self) -> bytes:
        """To be appended to a model's file. Of several, the last counts."""
        sentinels = self.sentinels.start, self.sentinels.stop, self.sentinels.step
        content = json.dumps(vars(self) | {"sentinels": sentinels}).encode()
        return _FIELD_TAG + wrappers_pb2.BytesValue(value=content).SerializeToString()[1:]


def find_sentinels(tokens: Iterable[tuple[int, str]]) -> range:
    """The ids of <extra_id_0>, <extra_id_1> and so on, for as long as they are neighbours."""
    ids = {token: index for index, token in tokens if SENTINEL.fullmatch(token)}
    name = "\u2581<extra_id_{}>" if "\u2581<extra_id_0>" in ids else "<extra_id_{}>"
    first, count = ids.get(name.format(0), 0), 0
    step = 1 if ids.get(name.format(1)) == first + 1 else -1
    while ids.get(name.format(count)) == first + count * step:
        count += 1
    return range(first, first + count * step, step)
