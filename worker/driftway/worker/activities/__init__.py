"""The half of a worker that runs activities. `ActivityWorker`, in `worker.py`, maps its parts."""
