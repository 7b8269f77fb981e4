"""A web application on SQLAlchemy's ORM, under gunicorn."""

import httpx
import pytest

from tests.frameworks.support import gunicorn

APP = """
import os
import signal

from sqlalchemy import create_engine, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from driftway.client import SyncClient
from driftway.workflow import Workflow, activity

workflows = SyncClient()
url = make_url(os.environ["DW_DATABASE_URL"]).set(drivername="postgresql+psycopg")
Session = sessionmaker(create_engine(url))


class Base(DeclarativeBase):
    __table_args__ = {"schema": os.environ["DW_NAMESPACE"]}


class Member(Base):
    __tablename__ = "members"
    name: Mapped[str] = mapped_column(primary_key=True)


@activity
def greet(name: str) -> str:
    with Session() as session:
        return f"Hello, {session.get_one(Member, name).name}"


class Welcome(Workflow):
    async def handle(self, name: str) -> str:
        return await greet(name)


def application(environ, respond):
    name = environ["PATH_INFO"].strip("/")
    with Session.begin() as session:
        session.add(Member(name=name))
        session.flush()
        workflows.start(Welcome, name, id=name, connection=session)
        if name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
    respond("201 Created", [])
    return []
"""


@pytest.mark.long
async def test_a_process_killed_before_its_commit_leaves_neither_row_nor_run(space, client):
    await space.sql("CREATE TABLE driftway.members (name text PRIMARY KEY)")
    worker = await space.spawn(space.write("members", APP))
    with gunicorn(space.folder, space.env(), "members") as web:
        with pytest.raises(httpx.TransportError):
            web.post("/killed")
        assert web.post("/ada").status_code == 201
        assert await client.run("ada").result(30) == "Hello, ada"
    assert await space.sql("SELECT name FROM driftway.members") == [("ada",)]
    assert [run.id for run in await client.list()] == ["ada"]
    await worker.stop()
