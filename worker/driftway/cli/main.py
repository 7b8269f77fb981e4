"""The entry point of `dw`."""

import sys
from typing import NoReturn

from driftway.process.entry import run_main


def _dispatch() -> int:
    # Imported here, so that Ctrl-C during the imports prints no traceback.
    from driftway.cli import dispatch
    from driftway.process import hash_seed

    hash_seed.enable()
    return dispatch.run(sys.argv[1:] or ["--help"])


def main() -> NoReturn:
    run_main(_dispatch)
