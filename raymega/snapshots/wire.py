"""Sending copies between workers, and reading them, over TCP.

A request is a fixed record that begins with the run's secret. Nothing that arrives here is unpickled. Ray's object
store would need one more copy, since a rank has no Ray, and writes to disk when it is full.
"""

import hmac
import socket
import struct
from typing import BinaryIO, NamedTuple

from raymega.snapshots.copies import CopyId, Endpoint

SECRET_BYTES = 32
TIMEOUT_SECONDS = 30.0  # with no byte moving
ACCEPTED = b"\1"
REFUSED = b"\0"
_RECORD = struct.Struct(f"<{SECRET_BYTES}s?8sQIQQI")


class Request(NamedTuple):
    is_put: bool
    copy: CopyId
    start: int
    size: int
    table_crc32: int = 0  # of a copy that is put

    def pack(self, secret: bytes) -> bytes:
        token, number, rank = self.copy
        return _RECORD.pack(secret, self.is_put, token.encode(), number, rank, self.start, self.size, self.table_crc32)


def receive_request(connection: socket.socket, secret: bytes) -> Request:
    record = bytearray(_RECORD.size)
    receive_into(connection, memoryview(record))
    given, is_put, token, number, rank, *rest = _RECORD.unpack(record)
    if not hmac.compare_digest(given, secret):
        raise PermissionError("the request is not from this run")
    return Request(is_put, CopyId(token.decode(), number, rank), *rest)


def receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        count = connection.recv_into(view)
        if not count:
            raise ConnectionError("the connection was closed")
        view = view[count:]


class Client:
    """A connection to one holder. Every method raises `OSError` if that holder cannot do what is asked."""

    def __init__(self, endpoint: Endpoint, secret: bytes) -> None:
        self._secret = secret
        self._connection = socket.create_connection(endpoint, TIMEOUT_SECONDS)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def put(self, copy: CopyId, file: BinaryIO, size: int, table_crc32: int) -> None:
        """Return once the holder has all of it."""
        self._connection.sendall(Request(True, copy, 0, size, table_crc32).pack(self._secret))
        self._expect("it has no room for the copy")
        self._connection.sendfile(file, 0, size)
        self._expect("it no longer wants the copy")

    def get(self, copy: CopyId, start: int, size: int) -> bytearray:
        self._connection.sendall(Request(False, copy, start, size).pack(self._secret))
        self._expect("it does not hold the copy")
        data = bytearray(size)
        receive_into(self._connection, memoryview(data))
        return data

    def close(self) -> None:
        self._connection.close()

    def _expect(self, refusal: str) -> None:
        answer = bytearray(1)
        receive_into(self._connection, memoryview(answer))
        if answer != ACCEPTED:
            raise OSError(refusal)
