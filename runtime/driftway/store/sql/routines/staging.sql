-- Reading the texts that store/staging.py sent ahead of a large statement.

CREATE FUNCTION driftway.staged_text(_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(piece, '' ORDER BY n) FROM driftway.staged_texts
            WHERE xact = pg_current_xact_id() AND name = _name);
END $$;

-- A text argument's value. An empty one stands for the text that was staged under this name.
CREATE FUNCTION driftway.unstage(_text text, _name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _text = '' THEN driftway.staged_text(_name) ELSE _text END
$$;
