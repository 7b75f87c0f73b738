"""Connections that cost little: one edge-triggered epoll, and replies that need not be copied."""

from __future__ import annotations

import asyncio
import select
import socket
import struct
from dataclasses import dataclass
from functools import cache

from suite.raw import NEGOTIATE, frame

ALL = 1 << 31
READ = select.EPOLLIN | select.EPOLLERR | select.EPOLLHUP
WRITE = select.EPOLLOUT | select.EPOLLERR | select.EPOLLHUP
# With MSG_TRUNC the kernel writes nothing here, but takes this many bytes at most.
SINK = bytearray(1 << 22)
API_VERSIONS = struct.pack(">ihhih", 10, 18, 0, 0, -1)
NOT_LEADER = 6

Waiters = dict[int, asyncio.Future[None]]


class BadAnswerError(Exception):
    """A request was refused, or its answer was wrong or cut short."""


class NotLeaderError(BadAnswerError):
    """A stock client would ask again."""


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise BadAnswerError(complaint)


class Poller:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.epoll = loop, select.epoll()
        self.readers: Waiters = {}
        self.writers: Waiters = {}
        loop.add_reader(self.epoll, self.wake)

    def wake(self) -> None:
        for descriptor, events in self.epoll.poll(0):
            for mask, waiters in (READ, self.readers), (WRITE, self.writers):
                if events & mask and (it := waiters.pop(descriptor, None)) and not it.done():
                    it.set_result(None)

    def wait(self, waiters: Waiters, link: socket.socket) -> asyncio.Future[None]:
        waiters[link.fileno()] = future = self.loop.create_future()
        return future


@cache
def poller_of(loop: asyncio.AbstractEventLoop) -> Poller:
    return Poller(loop)


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    is_wire: bool = False

    def new_link(self) -> Link:
        return Link(self.is_wire)

    async def connect(self, window: int = 0) -> Link:
        """`window` fixes the receive buffer, for a reader that is to be slow."""
        link = self.new_link()
        if window:
            link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        # The first send waits for the connection, and reports its failure.
        link.socket.connect_ex((self.host, self.port))
        link.poller.epoll.register(link.socket, READ | WRITE | select.EPOLLET)
        return link

    def hello(self, codec: int = 0) -> bytes:
        offer = struct.pack(">HHHB", 2, 2, 1, codec)
        return frame(NEGOTIATE, offer) if self.is_wire else API_VERSIONS

    async def dial(self, codec: int = 0, window: int = 0) -> Link:
        link = await self.connect(window)
        await link.call(self.hello(codec))
        return link

    async def dial_many(self, count: int, codec: int = 0, window: int = 0) -> list[Link]:
        links: list[Link] = []
        while left := min(count - len(links), 100):
            links += await asyncio.gather(*(self.dial(codec, window) for _ in range(left)))
        return links


class Link:
    """A reply is its payload: without Wire v2's header, or Kafka's size and correlation id."""

    answered = 0

    def __init__(self, is_wire: bool) -> None:
        self.is_wire, self.poller = is_wire, poller_of(asyncio.get_running_loop())
        self.socket = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A reset leaves no port in TIME_WAIT.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self.socket.close()

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                await self.poller.wait(self.poller.writers, self.socket)

    async def read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self.socket.recv(min(size, len(SINK))))
            except BlockingIOError:
                await self.poller.wait(self.poller.readers, self.socket)
                continue
            expect(parts[-1], "the broker closed the connection")
            size -= len(parts[-1])
        return b"".join(parts)

    async def skip(self, size: int) -> None:
        while size:
            try:
                count = self.socket.recv_into(SINK, min(size, len(SINK)), socket.MSG_TRUNC)
            except BlockingIOError:
                await self.poller.wait(self.poller.readers, self.socket)
                continue
            expect(count, "the broker closed the connection")
            size -= count

    async def reply_size(self) -> int:
        """Reads a reply's header. A Wire v2 error is read whole, and raised."""
        head = await self.read(32 if self.is_wire else 8)
        Link.answered += 1
        if not self.is_wire:
            return int.from_bytes(head[:4]) - 4
        size = int.from_bytes(head[20:24])
        if head[11] == 2:
            text = bytes(it if 32 < it < 127 else 32 for it in await self.read(size))
            message = " ".join(text.decode().split())
            raise (NotLeaderError if "NOT_LEADER" in message else BadAnswerError)(message)
        return size

    async def receive(self, keep: int = ALL) -> bytes:
        """The next reply's first `keep` bytes."""
        size = await self.reply_size()
        start = await self.read(min(size, keep))
        await self.skip(size - len(start))
        return start

    async def call(self, request: bytes, keep: int = ALL) -> bytes:
        await self.send(request)
        return await self.receive(keep)


class Reader:
    """Takes the fields of a reply in turn."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        self.at += max(size, 0)
        expect(self.at <= len(self.data), "the reply is cut short")
        return self.data[self.at - max(size, 0) : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), signed=True)

    def text(self) -> bytes:
        return self.take(self.number(2))

    def blob(self) -> bytes:
        return self.take(self.number(4))

    def array(self) -> range:
        return range(self.number(4))

    def no_error(self) -> None:
        if code := self.number(2):
            raise (NotLeaderError if code == NOT_LEADER else BadAnswerError)(f"Kafka error {code}")
