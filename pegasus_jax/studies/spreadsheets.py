"""CSV for people who open it in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Some spreadsheets skip blanks before they look for a formula, and take full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def to_csv(rows: Iterable[Sequence[str | float | None]]) -> bytes:
    """Numbers stay numbers, None is an empty cell, and no text is taken for a formula."""
    text = io.StringIO()
    # All text is quoted, so that none is split where a locale's delimiter is the semicolon.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel assumes a code page.
