"""A fan-out over a constant list, with typed results that a later step uses."""

import asyncio
from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, sleep

FORMATS = ["360p", "720p", "1080p"]


@dataclass
class Probe:
    seconds: int
    has_audio: bool = False
    language: str | None = None


@dataclass
class Rendition:
    url: str
    megabytes: int = 0


@activity
async def probe(video: str) -> Probe:
    await effect("probe", video)
    if video.startswith("silent"):
        return Probe(seconds=20)
    return Probe(seconds=90, has_audio=True, language="en")


@activity
async def encode(video: str, profile: str) -> Rendition:
    await effect("encode", video, profile)
    return Rendition(url=f"{video}/{profile}", megabytes=len(profile))


@activity
async def caption(video: str, language: str | None) -> None:
    await effect("caption", video, language)


@activity
async def publish(urls: list[str], megabytes: int) -> None:
    await effect("publish", megabytes, *urls)


class Transcode(Workflow):
    async def handle(self, video: str) -> int:
        details = await probe(video)
        renditions = await asyncio.gather(*[encode(video, profile) for profile in FORMATS])
        if details.has_audio:
            await caption(video, details.language)
        await sleep(43200)
        size = sum(rendition.megabytes for rendition in renditions)
        await publish([rendition.url for rendition in renditions], size)
        return details.seconds
