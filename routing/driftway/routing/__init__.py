"""Getting word to the right process through Redis. Any of it may be lost: Postgres is the truth."""
