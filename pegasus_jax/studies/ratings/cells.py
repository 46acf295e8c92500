"""Documents and summaries as the cells of a sheet."""

import re
import unicodedata

# Excel holds 32,767 UTF-16 units and 253 line breaks in a cell.
CELL_UNITS, _CELL_LINES = 32_000, 250
EMPTY = "[empty]"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def summary_cell(text: str) -> str:
    """One line in a tokenizer's normal form, so that its looks do not tell who wrote it."""
    text = unicodedata.normalize("NFKC", _CONTROL.sub(" ", text)).replace("<n>", " ")
    return " ".join(text.split()) or EMPTY


def document_cells(text: str) -> list[str]:
    """The whole document, in parts that a spreadsheet can hold."""
    text, cells = _CONTROL.sub(" ", text).strip(), []
    while text:
        cell = text[:CELL_UNITS]
        while (excess := units(cell) - CELL_UNITS) > 0:
            cell = cell[: -((excess + 1) // 2)]
        cell = "".join(cell.splitlines(keepends=True)[:_CELL_LINES])
        if len(cell) < len(text):  # End between words, unless the script has no spaces.
            cell = cell[: max(cell.rfind(" "), cell.rfind("\n")) + 1] or cell
        cells.append(cell)
        text = text[len(cell) :]
    return cells


def units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
