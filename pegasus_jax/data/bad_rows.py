"""What happens to rows that cannot be read."""

from collections.abc import Iterable, Iterator

from pegasus_jax.data.files import BadRow, Row
from pegasus_jax.errors import UserError


def good_rows(records: Iterable[Row | BadRow], skip: bool | None) -> Iterator[Row]:
    """`skip` is None for a command that cannot skip rows."""
    for record in records:
        if isinstance(record, Row):
            yield record
        elif skip is None:
            raise UserError(f"{record.message} Mend or remove that row.")
        elif not skip:
            raise bad_row_error(record)


def bad_row_error(row: BadRow) -> UserError:
    return UserError(f"{row.message} Mend it, or pass --skip-bad-rows to skip and count such rows.")
