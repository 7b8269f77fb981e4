"""Generated workflows do on Driftway exactly what the same source does on plain asyncio.

`DW_TEST_SEEDS=0-3000` tries more programs, and `DW_TEST_FEATURES=sets,sagas` fewer features.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.definition.pythons import ROOT, run_on
from tests.replay.programs import generator

DEFAULT_SEEDS = 80
FIRST, END = map(int, os.environ.get("DW_TEST_SEEDS", f"0-{DEFAULT_SEEDS}").split("-"))
FEATURES = os.environ.get("DW_TEST_FEATURES", ",".join(generator.FEATURES)).split(",")
PYTHON = "{}.{}".format(*sys.version_info)

pytestmark = pytest.mark.timeout(120 + END - FIRST)


def observe(folder, hash_seed, runner, *args):
    env = {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": str(hash_seed)}
    printed = run_on(PYTHON, ["-m", f"tests.replay.programs.{runner}", folder, *args], env)
    return {name: json.loads(seen) for name, seen in json.loads(printed).items()}


def first_difference(right, got, path=""):
    if isinstance(right, dict) and isinstance(got, dict):
        # What only Driftway has comes first: a block explains every other difference.
        for key in [*sorted(got.keys() - right.keys()), *right]:
            if right.get(key) != got.get(key):
                return first_difference(right.get(key), got.get(key), f"{path}/{key}")
    if isinstance(right, list) and isinstance(got, list) and path.endswith("/calls"):
        right, got = [c for c in right if c not in got], [c for c in got if c not in right]
    return f"{path}\n  asyncio:  {right}\n  Driftway: {got}"


def test_programs_do_what_they_do_on_plain_asyncio_cached_cold_and_under_another_hash_seed(
    tmp_path,
):
    for seed in range(FIRST, END):
        (tmp_path / f"program_{seed}.py").write_text(generator.source(seed, FEATURES))
    with ThreadPoolExecutor(1) as pool:
        cold = pool.submit(observe, tmp_path, 1, "on_driftway", "cold")
        right = observe(tmp_path, 0, "on_asyncio")
        modes = {
            "cached": observe(tmp_path, 1, "on_driftway", "cached"),
            "resumed": observe(tmp_path, 2, "on_driftway", "resumed"),
            "cold": cold.result(),
        }
    assert len(right) == END - FIRST
    differences = []
    for name, expected in right.items():
        if wrong := [mode for mode, seen in modes.items() if seen[name] != expected]:
            where = first_difference(expected, modes[wrong[0]][name])
            differences.append(f"{tmp_path / name} ({', '.join(wrong)}) differs at {where}")
    if differences:
        pytest.fail("\n".join([f"{len(differences)} programs differ.", *differences[:10]]), False)


def test_the_default_seeds_use_every_feature():
    lists = [generator.source(seed).partition("FEATURES = ")[2] for seed in range(DEFAULT_SEEDS)]
    for feature in generator.FEATURES:
        assert sum(repr(feature) in text.partition("\n")[0] for text in lists) >= 3, feature
