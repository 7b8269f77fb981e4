import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_runbook_has_a_section_for_each_alert():
    alerts = re.findall(r"- alert: (\w+)", (ROOT / "deploy/monitoring/alerts.yml").read_text())
    assert re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.M) == alerts != []
