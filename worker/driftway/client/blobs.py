"""Storing and loading a `Blob` from a client."""

from typing import TypeVar

from driftway.client.connector import Connector
from driftway.store.blobs import loading, writing
from driftway.workflow.blobs import Blob, decode_value, encode_value, reference_to, stored_id

T = TypeVar("T")


async def put(connector: Connector, value: T) -> Blob[T]:
    data = encode_value(value)
    return reference_to(await writing.put(await connector.database(), data), data, value)


async def get(connector: Connector, blob: Blob[T]) -> T:
    id = stored_id(blob)
    return decode_value(blob, (await loading.load(await connector.database(), [id]))[id].data)
