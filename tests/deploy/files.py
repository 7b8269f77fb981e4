"""The deployment files, as the tests read them."""

import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/monitoring/alerts.yml"


def documents(name):
    return list(yaml.safe_load_all((ROOT / name).read_text("utf-8")))


def alert_rules():
    return [rule for group in documents(ALERTS)[0]["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text("utf-8"))


def dashboard_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel["targets"]]


def dockerfile_stages():
    """Each stage's instructions, as pairs of a keyword and the rest."""
    text = (ROOT / "deploy/Dockerfile").read_text("utf-8")
    text = re.sub(r"(?m)^#.*\n", "", text).replace("\\\n", "")
    return [
        [tuple(line.split(None, 1)) for line in stage.splitlines()[1:] if line]
        for stage in re.split(r"(?m)^FROM ", text)[1:]
    ]
