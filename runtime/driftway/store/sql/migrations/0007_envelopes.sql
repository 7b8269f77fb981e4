-- The routines now look inside the envelope that a payload codec puts around stored JSON.
COMMENT ON COLUMN driftway.history.events IS
    'A JSON array of events or, under a payload codec, {"outline": [...], "sealed": "..."}.';
