import pytest

from etude.errors import UserError
from etude.system.text import Encoding, detect_encoding, read_text

TEXT = "name: “Café”\nprice: 5 €\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(write, encoding, line_end):
    assert read_text(write(TEXT.replace("\n", line_end).encode(encoding))) == TEXT


def test_windows_1252_is_marked_as_a_guess_also_far_into_a_file(write):
    assert detect_encoding(write(b"plain\n" * 400_000 + TEXT.encode("cp1252"))) == Encoding("cp1252", guessed=True)


@pytest.mark.parametrize(("text", "encoding"), [("сколько будет два", "cp1251"), ("二加二等于多少", "gbk")])
def test_another_script_is_not_taken_for_windows_1252(write, text, encoding):
    path = write(f"prompt\n{text}\n".encode(encoding))
    with pytest.raises(UserError, match="line 2: this is not UTF-8"):
        read_text(path)
    assert detect_encoding(path, legacy=encoding) == Encoding(encoding)


def test_a_legacy_encoding_leaves_utf_8_files_alone(write):
    assert detect_encoding(write(TEXT), legacy="cp1251") == Encoding("utf-8")


def test_mixed_encodings_name_the_line(write):
    with pytest.raises(UserError, match=r"line 3: .*mixes encodings"):
        read_text(write(TEXT.encode() + "naïve\n".encode("cp1252")))


def test_a_utf_16_file_that_was_cut_short_names_the_line(write):
    with pytest.raises(UserError, match="line 2: the file begins as UTF-16"):
        read_text(write(TEXT.encode("utf-16")[:-3]))


def test_what_is_not_a_text_file_is_named(write, tmp_path):
    with pytest.raises(UserError, match="Excel workbook"):
        read_text(write(b"PK\x03\x04rest"))
    with pytest.raises(UserError, match="does not exist"):
        read_text(tmp_path / "absent.yaml")
    with pytest.raises(UserError, match="cannot be read"):
        read_text(tmp_path)
