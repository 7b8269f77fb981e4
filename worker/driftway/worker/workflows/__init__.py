"""Running workflow code in a worker: turns, queries, and the cache of replayed runs."""
