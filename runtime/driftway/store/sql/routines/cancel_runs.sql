-- What a cancel request does besides entering the inbox. The caller has locked the runs.

-- A cancel may take a run past the limit that blocks it, so let workers try such runs again.
-- A block that code of schema 9 wrote has an unknown cause. At worst the run is blocked again.
CREATE FUNCTION driftway.retry_limit_blocks(_ids uuid[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY UPDATE driftway.runs
    SET status = 'running', due_at = driftway.now() + driftway.delivery_grace(), refused = NULL
    WHERE id = ANY (_ids) AND NOT struck AND octet_length(block) > 0
      AND hashtextextended(block, 0) IS DISTINCT FROM non_limit_block
    RETURNING 'wake', id::text, NULL, queue, marker;
END $$;

-- Send the same cancel request to each of these child runs.
CREATE FUNCTION driftway.cancel_children(_ids uuid[], _request text) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _length integer[];
BEGIN
    _ids := driftway.defer_if_held(_ids, 'cancel', _request);
    IF _ids IS NULL THEN
        RETURN;
    END IF;
    _length := ARRAY[cardinality(_ids)];
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(
        _ids, NULL, array_fill(_request, _length), array_fill(true, _length));
    RETURN QUERY SELECT * FROM driftway.retry_limit_blocks(_ids);
END $$;

-- Handle cancels that were just sent to runs whose start is delayed, or waits under a limit on open
-- runs. Such a run has nothing to clean up, so it closes without running any code. But no run
-- closes with unread messages, so one that has other messages starts now.
-- _closings has the closing event for each cancel, or NULL if the cancel's reason is encoded.
CREATE FUNCTION driftway.cancel_delayed(_ids uuid[], _closings text[])
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _id uuid;
    _closing text;
BEGIN
    FOR _id IN SELECT id FROM driftway.runs
               WHERE id = ANY (_ids) AND status = 'running' AND start IS NOT NULL
                 AND (started_at > _now
                      OR driftway.awaits_admission(queue, limit_key, true, generation, admitted)) LOOP
        -- Every message has a receipt, even a signal that the start carries. None of the earlier
        -- ones is a cancel, because the first cancel ends the delay.
        IF (SELECT count(*) FROM driftway.receipts WHERE run_id = _id)
           > cardinality(array_positions(_ids, _id)) THEN
            RETURN QUERY UPDATE driftway.runs
            SET started_at = least(started_at, _now), due_at = _now, admitted = limit_key <> '',
                deadline = deadline - driftway.elapsed(greatest(started_at, _now) - _now)
            WHERE id = _id
            RETURNING 'wake', id::text, NULL, queue, marker;
            CONTINUE;
        END IF;
        _closing := _closings[array_position(_ids, _id)];
        -- An encoded reason is not copied to the closing event, so its cancel stays visible, unread.
        IF _closing IS NOT NULL THEN
            DELETE FROM driftway.inbox WHERE run_id = _id;
        END IF;
        RETURN QUERY SELECT * FROM driftway.force_close_runs(
            ARRAY[_id], 'cancelled', coalesce(_closing, '{{WORKFLOW_CANCELLED}}'));
    END LOOP;
END $$;
