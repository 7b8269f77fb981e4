import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.space import until


def log_entries(worker, event):
    lines = [line for line in worker.log.splitlines() if line.startswith("{") and event in line]
    return [json.loads(line) for line in lines]


def port_of(worker):
    return log_entries(worker, "Serving probes")[0]["port"]


async def get(worker, path):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        return await http.get(f"http://127.0.0.1:{port_of(worker)}{path}")


async def wait_for_status(worker, path, status):
    async def check():
        return (await get(worker, path)).status_code == status

    await until(check, f"{path} gives {status}")


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def __call__(self, name, **labels):
        """The sum of the matching series. None if there are none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"driftway_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


async def scrape(worker, once=lambda scraped: True):
    async def check():
        scraped = Scrape((await get(worker, "/metrics")).text)
        return once(scraped) and scraped

    return await until(check, "the metrics that were expected")
