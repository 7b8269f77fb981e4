import pytest

from tests.replay.driver import Run


@pytest.fixture(params=["cached", "cold"])
def new_run(request):
    """Makes runs that have had no turn. Each test runs with the cache on, and with it off."""
    runs = []

    def make(cls, **options):
        runs.append(Run(cls, cache=request.param == "cached", **options))
        return runs[-1]

    yield make
    for run in runs:
        run.evict()


@pytest.fixture
def start(new_run):
    return lambda cls, *args, **options: new_run(cls).start(*args, **options)
