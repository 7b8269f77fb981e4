-- Enforcing the namespace's policy on processes that have no payload codec.

-- Raise if plaintext is refused. A process with no codec adds this to each statement with payloads.
CREATE FUNCTION driftway.check_plaintext() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT policy FROM driftway.plaintext) = 'refuse' THEN
        RAISE 'This namespace refuses payloads from a process with no codec'
        USING ERRCODE = '{{PLAINTEXT_REFUSED}}';
    END IF;
    RETURN true;
END $$;

-- Check that a worker may register, or raise. The lock lasts until the worker's row is committed,
-- so a change of policy to 'refuse' sees every worker that has no codec.
CREATE FUNCTION driftway.check_worker_codec(_has_codec boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF _has_codec THEN
        UPDATE driftway.plaintext SET policy = 'refuse' WHERE policy = 'auto';
        RETURN true;
    END IF;
    PERFORM FROM driftway.plaintext FOR SHARE;
    RETURN driftway.check_plaintext();
END $$;
