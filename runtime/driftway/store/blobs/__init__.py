"""Large values: writing them as blobs, loading them, and deleting those that no run needs.

A writer stores its blobs first, and then the row that refers to them. The routine that stores the
row also records the references, so they exist exactly when the row does. See `routines/blobs.sql`.
"""
