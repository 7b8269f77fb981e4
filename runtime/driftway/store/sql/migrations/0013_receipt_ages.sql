-- Lets pruning find a chain's old receipts without reading those that it keeps.
CREATE INDEX CONCURRENTLY receipts_accepted ON driftway.receipts (run_id, accepted_at);
