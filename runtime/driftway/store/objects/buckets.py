"""A bucket on S3, Google Cloud Storage or Azure, through obstore.

obstore's errors are never quoted or chained. They repeat the request's URL and the server's reply,
and either may hold a key or a token.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import anyio
from obstore import exceptions
from obstore.store import from_url

from driftway.model.config.blob_url import BlobUrl
from driftway.model.errors import UnavailableError, UsageError

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_RETRIES = 5
_RETRY_TIMEOUT = timedelta(seconds=30)
_DELETES_AT_ONCE = 16
_ERRORS = (exceptions.BaseError, OSError, ValueError)
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_REPLY = re.compile(r"status code: (\d{3})(?:.*?<Code>(\w{1,60})</Code>)?", re.DOTALL)


class Bucket:
    def __init__(self, url: BlobUrl) -> None:
        self.address = url.address
        options: Any = dict(url.options)
        endpoints = [options.get("endpoint"), *map(os.environ.get, _ENDPOINT_VARIABLES)]
        endpoint = next(filter(None, endpoints), "https://")
        if not re.match("https?://", endpoint, re.IGNORECASE):
            raise UsageError("The endpoint of DW_BLOB_URL must start with https:// or http://")
        try:
            self._store = from_url(
                url.address,
                config=options,
                client_options={"allow_http": True} if endpoint[:5].lower() == "http:" else None,
                retry_config={"max_retries": _RETRIES, "retry_timeout": _RETRY_TIMEOUT},
            )
        except _ERRORS:
            given = ", ".join(name for name in options if re.fullmatch("[a-z_]{1,40}", name))
            raise UsageError(
                f"DW_BLOB_URL ({self.address}) has an unknown or invalid option, or lacks one. "
                f"Check its options ({given or 'none'}) and the provider's variables against "
                "obstore's. Azure needs account_name."
            ) from None

    async def put(self, key: str, data: bytes) -> None:
        with self._explaining("write"):
            # One request, because the parts of an interrupted multipart upload stay for ever.
            await self._store.put_async(key, data, use_multipart=False)

    async def get(self, key: str) -> bytes | None:
        with self._explaining("read"):
            try:
                return bytes(await (await self._store.get_async(key)).bytes_async())
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):
                    raise
        return None

    async def delete(self, keys: list[str]) -> None:
        # One by one, because on GCS and Azure a bulk delete stops at the first absent key.
        left, errors = iter(keys), list[UnavailableError]()

        async def delete_some() -> None:
            try:
                for key in left:
                    with self._explaining("delete"), suppress(FileNotFoundError):
                        await self._store.delete_async(key)
            except UnavailableError as error:
                errors.append(error)

        async with anyio.create_task_group() as group:
            for _ in keys[:_DELETES_AT_ONCE]:
                group.start_soon(delete_some)
        if errors:
            raise errors[0]

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _ERRORS as error:
            if reply := _REPLY.search(str(error)):
                cause = f"the server answered {' '.join(filter(None, reply.groups()))}"
            else:
                cause = "the server, or the source of its credentials, did not answer as expected"
            raise UnavailableError(
                f"Cannot {verb} a blob in {self.address}: {cause}. Check DW_BLOB_URL, the network, "
                "the bucket and its region, and that the credentials may read, write and delete."
            ) from None
