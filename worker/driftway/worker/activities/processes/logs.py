"""Carry an activity process's log records to the worker, whose handlers then write them."""

import json
import logging
from collections.abc import Callable, Mapping

from driftway.model.log import Entry
from driftway.worker.activities.processes.protocol import Log


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Log], bool]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if not self._send(Log(_encode(record))):
                logging.StreamHandler().emit(record)
        except Exception:
            self.handleError(record)


def _encode(record: logging.LogRecord) -> str:
    message = record.msg.event if isinstance(record.msg, Entry) else record.getMessage()
    fields = vars(record) | {"msg": message, "args": None, "exc_info": None}
    if record.exc_info:
        # The standard formatter reads the first of these, and the one of `dw worker` the second.
        text = logging.Formatter().formatException(record.exc_info)
        fields |= {"exc_text": text, "exception": text}
    return json.dumps(fields, default=str, skipkeys=True)


def forward(send: Callable[[Log], bool], levels: Mapping[str, int]) -> None:
    """Replace every handler. The worker has the same ones, so a record would be written twice."""
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers, logger.propagate = [], True
    logging.root.handlers = [_Forwarder(send)]
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def write(message: Log) -> None:
    record = logging.makeLogRecord(json.loads(message.record))
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)
