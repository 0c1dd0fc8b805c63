"""Reading the boxes of a snapshot from its holders."""

import zlib
from collections.abc import Sequence

from raymega.checkpoint.boxes import BoxIndex, StoredBox
from raymega.checkpoint.index import merge
from raymega.errors import DamagedCheckpoint
from raymega.snapshots.copies import Endpoint, HeldCopy
from raymega.snapshots.wire import Client


class SnapshotReader:
    """It asks a holder at `address` first, and turns to the next holder if one fails or gives a damaged box."""

    def __init__(self, copies: Sequence[HeldCopy], secret: bytes, address: str) -> None:
        self._copies = {copy.index.file.name: copy for copy in copies}
        self._secret = secret
        self._address = address
        self._clients: dict[Endpoint, Client] = {}
        self._failures: dict[Endpoint, str] = {}  # such a holder is not waited for again
        indexes = [copy.index for copy in copies]
        self.tensors = BoxIndex("the snapshot", [index.file for index in indexes], merge(indexes), self.read)

    def read(self, box: StoredBox) -> bytearray:
        copy = self._copies[box.file]
        problems = []
        for holder in sorted(copy.holders, key=lambda holder: holder.address != self._address):
            if holder not in self._failures:
                try:
                    data = self._client(holder).get(copy.id, box.start, box.size)
                except OSError as error:
                    self._failures[holder] = str(error)
                else:
                    if zlib.crc32(data) == box.crc32:
                        return data
            problems.append(f"at {holder.address}, {self._failures.get(holder, 'it fails its checksum')}")
        raise DamagedCheckpoint(f"the part of rank {copy.id.rank} cannot be read: {'; '.join(problems)}")

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _client(self, holder: Endpoint) -> Client:
        if holder not in self._clients:
            self._clients[holder] = Client(holder, self._secret)
        return self._clients[holder]
