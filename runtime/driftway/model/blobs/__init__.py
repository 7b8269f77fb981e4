"""Large values, which are stored outside the rows that they belong to. Nothing here does I/O.

`format` is how they are stored, and `recent` chooses what a new value is stored as a change to.
`model.blob_references` is how a row names them, and `store.blobs` reads and writes them.
"""
