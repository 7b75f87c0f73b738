"""RocketMQ's remoting protocol: its connections, and the requests that several loads send."""

from __future__ import annotations

from suite.remoting import command, split

from .link import Link, Listener, expect

PULL, FIND_BY_KEY, COMMIT, HEARTBEAT, MEMBERS_CHANGED, CLUSTER = 11, 12, 15, 34, 40, 106
POP = 200_050
BAD_MESSAGE, NONE_MATCHED, NOT_FOUND = 13, 20, 22


class RemotingLink(Link):
    """A reply is a frame without its length."""

    async def reply_size(self) -> int:
        size = int.from_bytes(await self.read(4))
        Link.answered += 1
        return size


class RemotingListener(Listener):
    def new_link(self) -> Link:
        return RemotingLink(is_wire=False)

    def hello(self, codec: int = 0) -> bytes:
        return command(CLUSTER)


def answer(reply: bytes, *codes: int) -> bytes:
    """The body of a reply that has one of `codes`, or without any, success."""
    code, fields, body = split(reply)
    expect(code in (codes or (0,)), f"RocketMQ's code {code}: {fields['remark']}")
    return body


def pull(
    topic: str, offset: int, wait_ms: int = 0, sql: str = "", count: int = 32, size: int = 256 << 10
) -> bytes:
    """From the first queue, with the filter in the request."""
    return command(
        PULL,
        consumerGroup=topic,
        topic=topic,
        queueId=0,
        queueOffset=offset,
        maxMsgNums=count,
        maxMsgBytes=size,
        sysFlag=6 if wait_ms else 4,
        commitOffset=0,
        suspendTimeoutMillis=wait_ms,
        subscription=sql or "*",
        expressionType="SQL92" if sql else "TAG",
        subVersion=0,
    )


def pop(topic: str, wait_ms: int) -> bytes:
    return command(
        POP,
        consumerGroup=topic,
        topic=topic,
        queueId=-1,
        maxMsgNums=1,
        invisibleTime=300_000,
        pollTime=wait_ms,
        initMode=0,
    )
