-- Blobs and their references. A blob is kept while a run, a schedule or another blob refers to it.
--
-- A delta refers to its base by a column, which takes less room than a reference. Its run holds the
-- base while it is written.
--
-- A blob is uploaded before the row that needs it, and is safe for a day from then. The transaction
-- that stores the row also records the reference, and locks the blob against collection to do so.

-- Record that _holder needs these blobs. If a required one has been collected, raise. One that is
-- lost although something still refers to it is no error here: it blocks the runs that read it.
CREATE FUNCTION driftway.refer_to_blobs(_holder uuid, _generation integer, _ids uuid[], _required uuid[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _found uuid[];
    _gone uuid;
BEGIN
    IF current_setting('transaction_isolation') = 'read committed' THEN
        _found := ARRAY(SELECT id FROM driftway.blobs WHERE id = ANY (_ids) ORDER BY id FOR KEY SHARE);
        FOR _gone IN SELECT unnest(_required) EXCEPT SELECT unnest(_found) LOOP
            IF NOT EXISTS (SELECT FROM driftway.blob_references WHERE blob = _gone) THEN
                RAISE 'The blob % was deleted before it was used', _gone USING ERRCODE = '{{BLOB_GONE}}';
            END IF;
            _found := _found || _gone;
        END LOOP;
    ELSE
        -- The snapshot of an application's transaction may be older than the upload.
        PERFORM pg_advisory_xact_lock_shared(hashtextextended(id::text, 0)) FROM unnest(_ids) id;
        _found := _ids;
    END IF;
    INSERT INTO driftway.blob_references AS r (holder, blob, generation, held_at)
    SELECT DISTINCT _holder, unnest(_found), _generation, driftway.now() ORDER BY 2
    ON CONFLICT (holder, blob) DO UPDATE
    SET generation = greatest(r.generation, excluded.generation), held_at = excluded.held_at;
END $$;

-- Record the references that a stored text lists, in its envelope or at its start. See model/envelopes.py.
CREATE FUNCTION driftway.refer_from_text(_holder uuid, _generation integer, _text text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF left(_text, 100) ~ '{{ENVELOPE_START}}' THEN
        _text := split_part(_text, '{{ENVELOPE_MIDDLE}}', -1);
    END IF;
    IF starts_with(_text, '{{ENVELOPE_BLOBS}}') THEN
        PERFORM driftway.refer_to_blobs(
            _holder, _generation, array_agg(left(entry, 32)::uuid),
            array_agg(left(entry, 32)::uuid) FILTER (WHERE length(entry) > 32))
        FROM string_to_table(substr(split_part(_text, ';', 1), length('{{ENVELOPE_BLOBS}}') + 1), ',') entry;
    END IF;
END $$;

-- Whether any of these texts may refer to a blob. It is cheap enough for every batch.
CREATE FUNCTION driftway.may_have_blobs(_texts text[]) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT strpos(array_to_string(_texts, '') COLLATE "C", '{{ENVELOPE_MIDDLE}}{{ENVELOPE_BLOBS}}') > 0
$$;

-- Keep the blobs of each text for as long as its run. A run that does not exist is skipped.
CREATE FUNCTION driftway.hold_blobs(_runs uuid[], _texts text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.refer_from_text(r.id, r.generation, t.body)
    FROM unnest(_runs, _texts) t (id, body) JOIN driftway.runs r ON r.id = ANY (_runs) AND r.id = t.id;
END $$;

-- Keep the blobs that tasks' progress refers to for as long as their runs.
CREATE FUNCTION driftway.hold_progress_blobs(_keys text[], _progress text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.hold_blobs(ARRAY[driftway.run_of_key(p.key)], ARRAY[p.progress])
    FROM unnest(_keys, _progress) p (key, progress) WHERE starts_with(p.progress, '{{ENVELOPE_BLOBS}}');
END $$;

CREATE FUNCTION driftway.hold_blob_for_run(_run uuid, _blob uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.refer_to_blobs(id, generation, ARRAY[_blob], ARRAY[_blob])
    FROM driftway.runs WHERE id = _run;
END $$;

-- Keep the blobs of a turn that was just committed, and those of the children that it started.
CREATE FUNCTION driftway.hold_turn_blobs(_run uuid, _children uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.refer_from_text(r.id, r.generation, (
        SELECT h.events FROM driftway.history h WHERE h.run_id = r.id AND h.seq = r.seq))
    FROM driftway.runs r WHERE r.id = _run;
    PERFORM driftway.refer_from_text(id, generation, start) FROM driftway.runs WHERE id = ANY (_children);
END $$;

-- Drop a holder's references, or only those that no generation after _generation has renewed.
CREATE FUNCTION driftway.release_blobs(_holder uuid, _generation integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _each record;
BEGIN
    FOR _each IN
        DELETE FROM driftway.blob_references
        WHERE holder = _holder AND (_generation IS NULL OR generation <= _generation)
        RETURNING blob, held_at
    LOOP
        -- An upload that came before this reference has had its use, and needs no more protection.
        UPDATE driftway.blobs
        SET check_at = driftway.now(),
            uploaded_at = CASE WHEN uploaded_at > _each.held_at THEN uploaded_at END
        WHERE id = _each.blob;
    END LOOP;
END $$;

-- Release the blobs of a pruned run. _chain is set if later runs have reused its row.
CREATE FUNCTION driftway.release_run_blobs(_id uuid, _chain uuid, _generation integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _chain IS NULL THEN
        PERFORM driftway.release_blobs(_id, NULL);
    ELSIF EXISTS (SELECT FROM driftway.blob_references WHERE holder = _chain) THEN
        -- The current run has inherited the inbox, and may not have read it or its start yet.
        PERFORM driftway.refer_from_text(r.id, r.generation, body)
        FROM driftway.runs r, unnest(
            r.start || ARRAY(SELECT i.body FROM driftway.inbox i WHERE i.run_id = _chain)
            || ARRAY(SELECT m.body FROM driftway.set_aside_messages m WHERE m.run_id = _chain)) body
        WHERE r.id = _chain;
        PERFORM driftway.release_blobs(_chain, _generation);
    END IF;
END $$;

CREATE FUNCTION driftway.has_objects() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM driftway.unused_objects)
        OR EXISTS (SELECT FROM driftway.blobs WHERE object IS NOT NULL)
$$;

-- Replace the namespace's object store, if it is still _old and is unused. Returns the id in force.
CREATE FUNCTION driftway.adopt_object_store(_old text, _new text, _address text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM driftway.object_store FOR UPDATE;  -- Wait for any expect_objects.
    UPDATE driftway.object_store SET id = _new, address = _address
    WHERE id = _old AND NOT driftway.has_objects();
    RETURN (SELECT id FROM driftway.object_store);
END $$;

-- Release the blobs of a deleted schedule. An earlier release records no references when it starts
-- one of the schedule's runs, so those that have had no turn yet get theirs first.
CREATE FUNCTION driftway.release_schedule_blobs(_id uuid, _name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM driftway.blob_references WHERE holder = _id) THEN
        PERFORM driftway.refer_from_text(id, generation, start) FROM driftway.runs
        WHERE workflow_id > _name || '-' AND workflow_id < _name || '.' AND start IS NOT NULL;
        PERFORM driftway.release_blobs(_id, NULL);
    END IF;
END $$;

-- Note objects that are about to be uploaded, so that they are deleted if no blob ever names them.
-- Returns false if _store is no longer the namespace's store.
CREATE FUNCTION driftway.expect_objects(_store text, _keys text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM driftway.object_store WHERE id = _store FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO driftway.unused_objects (key, delete_at)
    SELECT unnest(_keys), driftway.now() + interval '{{BLOB_GRACE_SECONDS}} seconds' ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

-- Store blobs, each with its bytes or its object's key, and their references to other blobs.
CREATE FUNCTION driftway.store_blobs(
    _ids uuid[], _bases uuid[], _data bytea[], _keys text[],
    _holders uuid[], _links uuid[], _required boolean[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _each record;
    _key text;
    _is_new boolean;
BEGIN
    FOR _each IN SELECT n FROM generate_subscripts(_ids, 1) n ORDER BY _ids[n] LOOP
        INSERT INTO driftway.blobs AS b (id, base, data, object, uploaded_at, check_at)
        VALUES (_ids[_each.n], _bases[_each.n], _data[_each.n], _keys[_each.n], _now,
                _now + interval '{{BLOB_GRACE_SECONDS}} seconds')
        ON CONFLICT (id) DO UPDATE SET uploaded_at = _now
        RETURNING object, xmax = 0 INTO _key, _is_new;
        IF _keys[_each.n] IS NOT NULL THEN
            DELETE FROM driftway.unused_objects WHERE key = _keys[_each.n] AND NOT claimed;
            IF NOT FOUND AND _is_new THEN
                RAISE 'The object % was deleted before it was used', _key USING ERRCODE = '{{BLOB_GONE}}';
            END IF;
            CONTINUE WHEN NOT FOUND;  -- The statement was resent.
        END IF;
        CONTINUE WHEN _is_new;
        -- The new copy replaces the old one, so storing a value again mends a lost or corrupt blob.
        UPDATE driftway.blobs SET data = _data[_each.n], object = _keys[_each.n]
        WHERE id = _ids[_each.n] AND (data, object) IS DISTINCT FROM (_data[_each.n], _keys[_each.n]);
        INSERT INTO driftway.unused_objects (key, delete_at) SELECT _key, _now WHERE _key IS NOT NULL;
    END LOOP;
    PERFORM driftway.refer_to_blobs(holder, NULL, array_agg(id), array_agg(id) FILTER (WHERE required))
    FROM unnest(_holders, _links, _required) l (holder, id, required) GROUP BY holder;
END $$;

-- Return blobs in order, each followed by its bases back to a _known one, until _bytes are reached.
CREATE FUNCTION driftway.read_blobs(_ids uuid[], _known uuid[], _bytes bigint)
RETURNS TABLE (blob text, content bytea, key text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _id uuid;
BEGIN
    FOREACH _id IN ARRAY _ids LOOP
        LOOP
            _known := _known || _id;
            SELECT replace(id::text, '-', ''), data, object, base INTO blob, content, key, _id
            FROM driftway.blobs WHERE id = _id;
            EXIT WHEN NOT FOUND;
            RETURN NEXT;
            _bytes := _bytes - coalesce(octet_length(content), _bytes);
            IF _bytes <= 0 THEN
                RETURN;
            END IF;
            EXIT WHEN _id IS NULL OR _id = ANY (_known);
        END LOOP;
    END LOOP;
END $$;

-- Check one small batch of blobs, and delete those that nothing needs. Returns whether to go on.
CREATE FUNCTION driftway.collect_blobs() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _grace interval := interval '{{BLOB_GRACE_SECONDS}} seconds';
    _blob record;
BEGIN
    FOR _ IN 1 .. {{COLLECT_BLOBS}} LOOP
        SELECT id, base, object, uploaded_at INTO _blob FROM driftway.blobs
        WHERE check_at <= driftway.now() ORDER BY check_at LIMIT 1 FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        IF _blob.uploaded_at > _now - _grace
           OR NOT pg_try_advisory_xact_lock(hashtextextended(_blob.id::text, 0)) THEN
            UPDATE driftway.blobs SET check_at = _now + _grace WHERE id = _blob.id;
            CONTINUE;
        END IF;
        -- Earlier releases delete runs and schedules, and leave their references.
        IF EXISTS (
            SELECT FROM driftway.blob_references r WHERE r.blob = _blob.id AND (
                r.generation IS NULL
                OR (SELECT true FROM driftway.runs WHERE id = r.holder)
                OR (SELECT true FROM driftway.schedules WHERE id = r.holder))
        ) OR EXISTS (SELECT FROM driftway.blobs WHERE base = _blob.id) THEN
            UPDATE driftway.blobs SET check_at = _now + 30 * _grace WHERE id = _blob.id;
            CONTINUE;
        END IF;
        DELETE FROM driftway.blob_references WHERE blob = _blob.id;
        DELETE FROM driftway.blobs WHERE id = _blob.id;
        INSERT INTO driftway.unused_objects (key, delete_at)
        SELECT _blob.object, _now WHERE _blob.object IS NOT NULL;
        PERFORM driftway.release_blobs(_blob.id, NULL);
        UPDATE driftway.blobs SET check_at = _now WHERE id = _blob.base;
    END LOOP;
    RETURN true;
END $$;

-- Return objects to delete. No blob can name one from now on. If the caller does not then remove its
-- row, it is returned again later.
CREATE FUNCTION driftway.claim_unused_objects() RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    UPDATE driftway.unused_objects SET claimed = true, delete_at = driftway.now() + interval '600 seconds'
    WHERE key = ANY (ARRAY(
        SELECT key FROM driftway.unused_objects WHERE delete_at <= driftway.now()
        ORDER BY delete_at LIMIT 500 FOR UPDATE SKIP LOCKED))
    RETURNING key;
END $$;
