-- A process with no payload codec adds this to each statement that carries payloads.
CREATE FUNCTION driftway.check_plaintext() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT policy FROM driftway.plaintext) = 'refuse' THEN
        RAISE 'This namespace refuses payloads from a process with no codec' USING ERRCODE = '{{PLAINTEXT_REFUSED}}';
    END IF;
    RETURN true;
END $$;

-- Let a worker join, or raise. The lock lasts until its row is committed, so whoever begins to
-- refuse plaintext then finds every worker that has no codec.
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
