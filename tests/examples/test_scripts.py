import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

LAST_LINES = {
    "approval": "The expense was approved",
    "order_saga": "Run o-2 failed: ActivityError: Activity ship failed: "
    "ApplicationError: The order has no address.",
    "orders_api": "The order is shipped",
    "support_agent": "I have refunded 40 for order o-17.",
    "subscription": "Paid 428.70 for 37 periods, over 4 runs",
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_runs_as_a_script(script, shared_servers, monkeypatch, capsys):
    monkeypatch.setenv("DW_TEST_DATABASE_URL", shared_servers.database_url)
    monkeypatch.setenv("DW_TEST_REDIS_URL", shared_servers.redis_url)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == LAST_LINES[script.stem]
