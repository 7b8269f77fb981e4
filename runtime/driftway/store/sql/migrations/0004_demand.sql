-- Only routines change: driftway.demand() is new, and sweeps share their room between lanes.
SELECT;
