import pytest

from driftway.cli import dispatch
from tests.cli.support import Outcome


@pytest.fixture
def dw_in(capsys, monkeypatch):
    """Runs a command line in this process against a namespace, which saves starting Python."""

    def run(space, *args, **variables):
        with monkeypatch.context() as patch:
            for name, value in (space.env() | variables).items():
                patch.setenv(name, value)
            patch.chdir(space.folder)
            capsys.readouterr()
            status = dispatch.run(args)
        return Outcome(status, *capsys.readouterr())

    return run
