"""An application's own logging configuration does not silence the engine."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging.config, sys

from driftway.model.log import log
from driftway.process import logs
from driftway.workflow import logger

def configure(name, **config):
    handlers = {"own": {"class": "logging.StreamHandler", "stream": "ext://sys.stderr"}}
    logging.config.dictConfig({"version": 1, "handlers": handlers, **config})
    log().info(f"<engine, {name}>")
    logger.info(f"<workflow, {name}>")

if sys.argv[1] == "dw worker":
    logs.configure(logs.Level.INFO)
log().debug("The logger exists before the application configures logging")
configure("no root")
configure("own handler", root={"handlers": ["own"], "level": "INFO"})
configure("quiet root", root={"handlers": ["own"], "level": "WARNING"})
configure("no handler", root={"level": "INFO"})
configure("asked for less", root={"handlers": ["own"]}, loggers={"driftway": {"level": "ERROR"}})
"""


@pytest.mark.parametrize(
    ("host", "logged"),
    [
        ("dw worker", ["no root", "own handler", "quiet root", "no handler"]),
        ("embedded", ["own handler"]),
    ],
)
def test_dictconfig_hides_only_what_it_asks_to_hide(host, logged):
    done = subprocess.run([sys.executable, "-c", PROGRAM, host], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = [line.partition("<")[2].partition(">")[0] for line in done.stderr.splitlines()]
    assert found == [f"{source}, {name}" for name in logged for source in ("engine", "workflow")]
