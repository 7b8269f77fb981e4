-- No table changes. A schedule's tick is demand for its queue's promoted marker.
SELECT;
