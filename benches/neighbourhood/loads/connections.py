"""Connections that come and go or stop halfway, and a node that comes back."""

from __future__ import annotations

import asyncio
import os
import signal
from contextlib import suppress

from ..batches import ZSTD, batch, bomb, record
from ..link import Link, expect
from ..load import OVER_KAFKA, OVER_WIRE, Run, load


@load(OVER_KAFKA, OVER_WIRE, connections=10_000)
async def storms(run: Run) -> None:
    """5,000 clients connect, greet and reset their connections, all together, again and again."""
    await run.begin()
    while run.is_on():
        links = await asyncio.gather(*(run.listener.dial() for _ in range(2500)))
        links += await asyncio.gather(*(run.listener.dial() for _ in range(2500)))
        for link in links:
            link.close()


@load(OVER_KAFKA, OVER_WIRE, connections=3000, short=True)
async def half_frames(run: Run) -> None:
    """3,000 clients send part of a write of up to 4 MB, and stop. The broker may close them."""
    topic = await run.topic()
    sizes = 1000, 10_000, 60_000, 500_000, 4_000_000
    frames = [run.protocol.produce(topic, batch([record(bytes(it))])) for it in sizes]

    async def stall(link: Link) -> None:
        frame = run.random.choice(frames)
        with suppress(OSError):
            await link.send(frame[: min(len(frame) // 2, 20_000)])

    links = await run.listener.dial_many(3000)
    await run.begin()
    await run.together(map(stall, links))
    await run.stay()


@load(OVER_KAFKA, alone=True)
async def catch_up(run: Run) -> None:
    """A follower is stopped, misses 200 MB and 100 compressed batches, and catches up."""
    nodes, topic = run.nodes, await run.topic(1, {"index_keys": "true"})
    followers = set(nodes.nodes) - {leader for _, leader in nodes.leaders().values()}
    if not followers:
        return run.note("there is no follower")
    pid = nodes.processes[max(followers)].pid
    os.kill(pid, signal.SIGSTOP)
    try:
        await run.fill(topic, batch([record(run.random.randbytes(1000))] * 1000), 200)
        await run.fill(topic, bomb(ZSTD), 100)
        expect(await run.metric("lane_follower_lag_entries"), "the follower is not behind")
        await run.begin()
    finally:
        os.kill(pid, signal.SIGCONT)
    # The good client's last few records are always on their way.
    while await run.metric("lane_follower_lag_entries") > 10:
        await asyncio.sleep(0.1)
