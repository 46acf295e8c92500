import pytest

from tests.data.files.samples import PAIRS, TEXT, TEXT_WRITERS, read, records

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "cp1252"), *((mark, name) for mark in ("", "\ufeff") for name in ("utf-8", *WIDE))],
)
@pytest.mark.parametrize("name", TEXT_WRITERS)
def test_encodings_and_line_ends_change_nothing(tmp_path, name, mark, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        content = mark + TEXT_WRITERS[name](records(PAIRS)).replace("\n", line_end)
        assert read(tmp_path, name, content.encode(encoding)) == PAIRS


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("line", ["今天下雨。上午天晴。", "Сегодня идёт дождь"])
def test_wide_encodings_without_a_mark_in_other_scripts(tmp_path, line, encoding):
    assert read(tmp_path, "a.txt", f"{line}\n{line}\n".encode(encoding), TEXT) == [(line,)] * 2


@pytest.mark.parametrize("ending", ["é", "é.\n"])
def test_windows_1252_that_shows_only_at_the_end(tmp_path, ending):
    content = ("Plain rain.\n" * 20_000 + f"Caf{ending}").encode("cp1252")
    assert read(tmp_path, "a.txt", content, TEXT)[-1] == (f"Caf{ending.strip()}",)


def test_windows_1252_may_hold_pairs_that_are_valid_utf_8(tmp_path):
    line = "Die Brücke ist „groß“ und schön."
    assert read(tmp_path, "a.txt", line.encode("cp1252"), TEXT) == [(line,)]


@pytest.mark.parametrize(("damage", "byte"), [(b"\xe9", "E9"), (b"\xe2\x80", "E2")])
def test_one_bad_character_in_utf_8_is_a_bad_row(tmp_path, damage, byte):
    content = b"text\nCaf" + damage + "\nThé\n".encode()
    assert read(tmp_path, "a.csv", content, TEXT) == [
        f"line 2: field 'text' is not valid UTF-8 (byte 0x{byte} after 'Caf'); "
        "save the file as UTF-8.",
        ("Thé",),
    ]


def test_a_byte_order_mark_settles_the_encoding(tmp_path):
    (row,) = read(tmp_path, "a.txt", b"\xef\xbb\xbfCaf\xe9 cr\xe8me", TEXT)
    assert row.startswith("line 1: the text is not valid UTF-8")


def test_utf_8_rows_in_a_windows_1252_file_are_not_garbled(tmp_path):
    content = "Crème brûlée\n".encode("cp1252") + "Café\n".encode()
    assert read(tmp_path, "a.txt", content, TEXT) == [
        ("Crème brûlée",),
        "line 2: the text is UTF-8 in a Windows-1252 file; save all of the file as UTF-8.",
    ]


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Сегодня идёт дождь", "cp1251"),
        ("きょうはあめがふります。", "shift_jis"),
        ("今天下雨。", "gbk"),
    ],
)
def test_code_pages_of_other_scripts_are_refused(tmp_path, line, encoding):
    (row,) = read(tmp_path, "a.txt", line.encode(encoding), TEXT)
    assert "is not valid UTF-8" in row


def test_a_zero_byte_does_not_make_a_file_utf_16(tmp_path):
    assert read(tmp_path, "a.csv", b"text\nRain\0 fell\n", TEXT) == [("Rain\0 fell",)]


def test_half_a_character_in_utf_16_is_a_bad_row(tmp_path):
    rows = read(tmp_path, "a.txt", "Rain \ud83c.\nSun.".encode("utf-16", "surrogatepass"), TEXT)
    assert rows[0].startswith("line 1: the text is not valid UTF-16-LE")
    assert rows[1] == ("Sun.",)


def test_half_an_emoji_in_json_becomes_the_replacement_character(tmp_path):
    content = r'{"text": "Rain \ud83c\udf27 \ud83c\r\nSun\r."}'
    assert read(tmp_path, "a.jsonl", content, TEXT) == [("Rain 🌧 \ufffd\nSun\n.",)]
