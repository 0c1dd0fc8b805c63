import pytest

from raymega.errors import UserError
from raymega.storage.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_reads_the_same(tmp_path, encoding):
    (tmp_path / "a").write_bytes("café: 1\r\nb: 2\rc: 3\n".encode(encoding))
    assert read_text(tmp_path / "a", limit=100, what="config") == "café: 1\nb: 2\nc: 3\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"a" * 101, "limit of 100 bytes"),
        (b"\xef\xbb\xbfa\ncaf\xe9", "line 2: not valid UTF-8"),
        (b"a\0\0b", "binary"),
    ],
)
def test_the_error_names_the_file_and_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(UserError, match=rf"config .*job\.yaml.*{message}"):
        read_text(tmp_path / "job.yaml", limit=100, what="config")
