"""Reading text as people save it: with byte-order marks, in UTF-16, with any line ending."""

import codecs
import os

from raymega.display import format_bytes
from raymega.errors import StorageDown, UserError
from raymega.storage.paths import object_path

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
HEAD_BYTES = 4096


def detect_encoding(head: bytes) -> str:
    """Name the codec for a file that starts with `head`. The codec drops the byte-order mark, if there is one."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows as a zero in the high byte of every space, digit and Latin letter.
    even, odd = head[0:HEAD_BYTES:2].count(0), head[1:HEAD_BYTES:2].count(0)
    if max(even, odd) > max(min(len(head), HEAD_BYTES) // 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_bytes(path: str | os.PathLike[str], *, limit: int, what: str) -> bytes:
    """Return a user's file or object of at most `limit` bytes. `what` names its role in messages, such as "config"."""
    try:
        with remote.reader() if (remote := object_path(path)) else open(path, "rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise UserError(f"{what} {path} does not exist") from None
    except IsADirectoryError:
        raise UserError(f"{what} {path} is a folder; name a file") from None
    except StorageDown:
        raise
    except OSError as error:
        raise UserError(f"{what} {path} cannot be read: {error.strerror or error}") from None
    if len(data) > limit:
        raise UserError(f"{what} {path} is over the limit of {format_bytes(limit)}; is it the right file?")
    return data


def read_text(path: str | os.PathLike[str], *, limit: int, what: str) -> str:
    """Like `read_bytes`, but decoded, with no byte-order mark and with every line ending turned into `\\n`."""
    data = read_bytes(path, limit=limit, what=what)
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{what} {path}, line {line}: not valid {encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise UserError(f"{what} {path} is a binary file, not text; is it the right file?")
    return text.replace("\r\n", "\n").replace("\r", "\n")
