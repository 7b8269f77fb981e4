import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.support import install_shop
from tests.space import DW


@contextmanager
def dev(folder, *args):
    with subprocess.Popen([*DW, "dev", *args], cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            assert b"Local servers are ready" in process.stdout.readline()
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 0


@pytest.mark.long
def test_commands_find_dev_and_its_runs_outlive_a_restart(bare_dw, tmp_path):
    with dev(tmp_path):
        assert bare_dw("workflow:start", "Echo", '"kept"', "--id", "early").status == 0
    assert "dw dev" in bare_dw("workflow:list").refused(2)
    with dev(tmp_path, install_shop(tmp_path)):
        assert bare_dw("workflow:result", "early", "--timeout", "30").json == "kept"
