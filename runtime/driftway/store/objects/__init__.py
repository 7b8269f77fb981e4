"""Keeping the bytes of blobs outside Postgres, in the store that `DW_BLOB_URL` names."""
