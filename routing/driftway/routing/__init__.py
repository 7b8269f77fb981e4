"""Notifying other processes through Redis. Any message may be lost, since Postgres has the data."""
