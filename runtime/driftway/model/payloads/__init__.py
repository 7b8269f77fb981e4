"""Converting arguments and results to and from JSON, guided by their type annotations.

`signatures` handles a whole call and `serializer` a single value. The other modules support those
two. Encryption by a payload codec is a separate, later step: see `driftway.model.envelopes`.
"""
