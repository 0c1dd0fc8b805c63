"""A Ray actor that queues messages between the driver and the workers.

Messages are queued as bytes, so that the actor's process imports nothing but Ray.
"""

import asyncio
import contextlib
import pickle
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ray

if TYPE_CHECKING:
    from raymega.launch.protocol import DriverToWorker, Envelope

_DRIVER = "driver"


class _MailboxActor:
    def __init__(self) -> None:
        self._queues: dict[str, list[bytes]] = defaultdict(list)
        self._arrivals: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._polled_at: dict[str, float] = {}

    async def put(self, messages: list[tuple[str, bytes]]) -> None:
        for recipient, message in messages:
            self._queues[recipient].append(message)
            self._arrivals[recipient].set()

    async def take(self, recipient: str, timeout: float) -> list[bytes]:
        self._polled_at[recipient] = time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._arrivals[recipient].wait(), timeout)
        self._arrivals[recipient].clear()
        return self._queues.pop(recipient, [])

    async def silent_seconds(self, recipients: list[str]) -> list[float]:
        now = time.monotonic()
        return [now - self._polled_at.get(recipient, now) for recipient in recipients]


class Mailbox:
    """A picklable handle. The actor lives on the driver's node and ends with the driver.

    A send returns once its messages are queued, which keeps each sender's messages in order.
    """

    def __init__(self) -> None:
        this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor_class = ray.remote(_MailboxActor).options(num_cpus=0, label_selector=this_node, max_concurrency=10**5)
        self._actor: Any = actor_class.remote()

    def send_to_workers(self, messages: Mapping[str, "DriverToWorker"]) -> None:
        ray.get(self._actor.put.remote([(worker, pickle.dumps(message)) for worker, message in messages.items()]))

    def send_to_driver(self, envelopes: Sequence["Envelope"]) -> None:
        ray.get(self._actor.put.remote([(_DRIVER, pickle.dumps(envelope)) for envelope in envelopes]))

    def receive_from_driver(self, worker: str, timeout: float) -> list["DriverToWorker"]:
        """Wait up to `timeout` for messages. The call also shows that the worker is alive."""
        return [pickle.loads(message) for message in ray.get(self._actor.take.remote(worker, timeout))]

    def receive_from_workers(self, timeout: float) -> list["Envelope"]:
        return [pickle.loads(envelope) for envelope in ray.get(self._actor.take.remote(_DRIVER, timeout))]

    def silent_seconds(self, workers: Sequence[str]) -> dict[str, float]:
        """Return the time since each worker last polled. The actor measures it, since the driver may be busy."""
        return dict(zip(workers, ray.get(self._actor.silent_seconds.remote(list(workers))), strict=True))

    def close(self) -> None:
        ray.kill(self._actor)
