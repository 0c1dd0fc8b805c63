"""Writes and deletes that an object store makes only if the object is still as it was seen.

pyarrow has none, so these use each cloud's own client, which finds the same credentials.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from typing import IO, Any, Protocol
from urllib.parse import parse_qsl

from raymega.storage.paths import ObjectPath
from raymega.storage.retry import Outage

_TIMEOUT_SECONDS = 60


class Conflict(Exception):
    """The object has changed since it was seen."""


class Bucket(Protocol):
    def tag(self, key: str) -> str | None:
        """Return what changes whenever the object does, or None if there is no object."""

    def put(self, key: str, source: IO[bytes], tag: str | None) -> None: ...

    def delete(self, key: str, tag: str) -> None: ...


def bucket_of(path: ObjectPath) -> Bucket:
    return _connect(ObjectPath(path.scheme, path.bucket, "", path.query), os.getpid())


@cache
def _connect(root: ObjectPath, _pid: int) -> Bucket:
    """A forked process must not use its parent's connections."""
    options = dict(parse_qsl(root.query))
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    if root.scheme == "gs":
        return _GoogleBucket(root.bucket, endpoint)
    return _S3Bucket(root.bucket, endpoint, root.region, options.get("tls_ca_file_path"))


def _failure(status: int, error: Exception) -> Exception:
    if status in (409, 412):
        return Conflict()
    if status == 404:
        return FileNotFoundError(str(error))
    return Outage(str(error)) if status >= 500 or status in (408, 429) else OSError(str(error))


class _S3Bucket:
    def __init__(self, name: str, endpoint: str | None, region: str | None, certificates: str | None) -> None:
        import boto3
        from botocore.config import Config

        config = Config(
            retries={"mode": "standard", "total_max_attempts": 1},  # a repeat must prove its ownership again
            connect_timeout=5,
            read_timeout=_TIMEOUT_SECONDS,
            request_checksum_calculation="when_required",  # as other makers' stores expect
        )
        self._client = boto3.Session().client("s3", region, endpoint_url=endpoint, verify=certificates, config=config)
        self._name = name
        self._unconditional: set[str] = set()  # operations for which this store has said that it takes no condition

    def tag(self, key: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return str(self._call("head_object", {}, Key=key)["ETag"])
        return None

    def put(self, key: str, source: IO[bytes], tag: str | None) -> None:
        self._call("put_object", {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}, Key=key, Body=source)

    def delete(self, key: str, tag: str) -> None:
        self._call("delete_object", {"IfMatch": tag}, Key=key)

    def _call(self, operation: str, condition: dict[str, str], **arguments: Any) -> Any:
        from botocore import exceptions

        if operation in self._unconditional:
            condition = {}
        try:
            return getattr(self._client, operation)(Bucket=self._name, **arguments, **condition)
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 501 and condition:
                self._unconditional.add(operation)
                raise Conflict from None
            if status == 404 and "IfMatch" in condition:
                raise Conflict from None
            raise _failure(status, error) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Outage(str(error)) from None
        except exceptions.BotoCoreError as error:
            raise OSError(str(error)) from None


class _GoogleBucket:
    def __init__(self, name: str, endpoint: str | None) -> None:
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        credentials = AnonymousCredentials() if endpoint and endpoint.startswith("http:") else None
        with self._translating():
            self._bucket = Client(None, credentials, client_options={"api_endpoint": endpoint}).bucket(name)
        self._once = {"retry": None, "timeout": _TIMEOUT_SECONDS}

    def tag(self, key: str) -> str | None:
        with self._translating():
            blob = self._bucket.get_blob(key, **self._once)
        return None if blob is None else str(blob.generation)

    def put(self, key: str, source: IO[bytes], tag: str | None) -> None:
        blob = self._bucket.blob(key)
        size = source.seek(0, os.SEEK_END)
        with self._translating():
            blob.upload_from_file(source, rewind=True, size=size, if_generation_match=int(tag or 0), **self._once)

    def delete(self, key: str, tag: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._translating():
            self._bucket.delete_blob(key, if_generation_match=int(tag), **self._once)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        import requests
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError

        try:
            yield
        except GoogleAPICallError as error:
            raise _failure(error.code or 500, error) from None
        except (requests.ConnectionError, requests.Timeout, TransportError) as error:
            raise Outage(str(error)) from None
        except GoogleAuthError as error:
            raise OSError(str(error)) from None
