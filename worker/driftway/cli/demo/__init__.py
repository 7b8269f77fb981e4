"""`dw demo`. `build_a.py` and `build_b.py` are the app that it deploys."""

import os

import typer
import uvloop

from driftway.cli import output

commands = typer.Typer()


@commands.command("demo")
def demo() -> None:
    """Watch a workflow survive a crash and a deploy.

    It runs real workers on throwaway servers, and leaves nothing behind.
    """
    from driftway.cli.demo.cluster import demo_cluster
    from driftway.cli.demo.scenario import run_scenario

    for name in [name for name in os.environ if name.startswith("DW_")]:
        del os.environ[name]
    output.say("Starting throwaway servers. Every history below is read from Postgres.")
    with demo_cluster() as cluster:
        uvloop.run(run_scenario(cluster))
