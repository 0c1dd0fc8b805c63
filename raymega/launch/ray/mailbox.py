"""The actor through which the driver and the hosts reach each other.

Letters travel as bytes, so that its process imports nothing but Ray.
"""

import asyncio
import contextlib
import pickle
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

DRIVER = "driver"


class Envelope(NamedTuple):
    sender: str
    token: str  # of the start that it is about; empty for the host itself
    body: Any


class _Boxes:
    def __init__(self) -> None:
        self._boxes: dict[str, list[bytes]] = defaultdict(list)
        self._bells: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._seen: dict[str, float] = {}

    async def post(self, letters: list[tuple[str, bytes]]) -> None:
        for address, letter in letters:
            self._boxes[address].append(letter)
            self._bells[address].set()

    async def collect(self, address: str, timeout: float) -> list[bytes]:
        self._seen[address] = time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._bells[address].wait(), timeout)
        self._bells[address].clear()
        return self._boxes.pop(address, [])

    async def silence(self, addresses: list[str]) -> list[float]:
        now = time.monotonic()
        return [now - self._seen.get(address, now) for address in addresses]


class Mailbox:
    """A picklable handle. The actor lives on the driver's node and ends with the driver."""

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._actor: Any = ray.remote(_Boxes).options(num_cpus=0, label_selector=here, max_concurrency=10**5).remote()

    def post(self, letters: Sequence[tuple[str, Envelope]]) -> None:
        """Returns once they are delivered, which keeps each sender's letters in order."""
        ray.get(self._actor.post.remote([(address, pickle.dumps(letter)) for address, letter in letters]))

    def collect(self, address: str, timeout: float) -> list[Envelope]:
        """Wait up to `timeout` for letters. Asking also shows that the owner of `address` is alive."""
        return [pickle.loads(letter) for letter in ray.get(self._actor.collect.remote(address, timeout))]

    def silence(self, addresses: Sequence[str]) -> dict[str, float]:
        """Return the seconds since each owner last asked, by the actor's clock: a busy driver accuses nobody."""
        return dict(zip(addresses, ray.get(self._actor.silence.remote(list(addresses))), strict=True))

    def close(self) -> None:
        ray.kill(self._actor)
