"""DW_BLOB_URL as people type it. Nothing here contacts a store."""

import pytest

from driftway.model.config.blob_url import parse_blob_url
from driftway.model.config.settings import load_settings
from driftway.model.errors import UsageError
from driftway.store.objects.stores import open_store

SERVERS = {"database_url": "postgresql:///unused", "redis_url": "unix:///unused"}


@pytest.mark.parametrize(
    ("text", "address", "options"),
    [
        (' "S3://Bucket/a/b/"\r\n', "s3://Bucket/a/b", {}),
        (
            "s3://b?Endpoint_URL=http://h:1&token=a+b/c%26=",
            "s3://b",
            {"endpoint": "http://h:1", "token": "a+b/c&="},
        ),
        ("gcs://bucket/a", "gs://bucket/a", {}),
        ("azure://container/a?account_name=x", "az://container/a", {"account_name": "x"}),
        ("file:///mnt/my%20blobs/", "/mnt/my blobs", {}),
        ("/mnt/what?/", "/mnt/what?", {}),
    ],
)
def test_a_url_gives_an_address_and_options(monkeypatch, text, address, options):
    monkeypatch.setenv("DW_BLOB_URL", text)
    url = parse_blob_url(load_settings(**SERVERS).keywords()["blob_url"])
    assert (url.address, dict(url.options)) == (address, options)


@pytest.mark.parametrize("text", ["", " ", "Postgres"])
def test_a_keyword_can_keep_blobs_in_postgres(monkeypatch, text):
    monkeypatch.setenv("DW_BLOB_URL", "/mnt/blobs")
    assert load_settings(**SERVERS, blob_url=text).blob_url == ""


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("blobs", "absolute path"),
        ("file://blobs/here", "absolute path"),
        ("https://hunter2@host/bucket", "add .endpoint="),
        ("s3://key:hunter2@bucket", "AWS_ACCESS_KEY_ID"),
        ("s3://key/hunter2@bucket", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket/a&secret_access_key=hunter2", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket?hunter2", "NAME=VALUE"),
        ("s3://bucket?endpoint=hunter2", "must start with https://"),
        ("s3://bucket?endpoint=http://127.0.0.1:1&secrt=hunter2", r"options \(endpoint, secrt\)"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(text, cure):
    with pytest.raises(UsageError, match=cure) as raised:
        open_store(text)
    assert "hunter2" not in str(raised.value)
