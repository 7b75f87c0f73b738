"""RocketMQ's gRPC protocol by hand: enough of HTTP/2 and protobuf to misbehave with."""

from __future__ import annotations

import struct
from collections import deque

from .batches import unsigned
from .link import BadAnswerError, Link, Listener, Reader, expect

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RESET, SETTINGS, _, PING, GO_AWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS = 1, 1, 4
STREAMS_MAX, INITIAL_WINDOW = 3, 4
FRAME_BYTES, FIRST_WINDOW, WINDOW_MAX = 16_384, 65_535, (1 << 31) - 1
CANCEL = (8).to_bytes(4)
OK, NO_MESSAGE, BODY_TOO_LARGE = 20_000, 40_401, 41_301
IDENTITY, GZIP = 1, 2


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def header_block(method: str, client: str = "neighbour") -> bytes:
    """Literals of under 128 bytes, which need no table."""
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "localhost",
        ":path": f"/apache.rocketmq.v2.MessagingService/{method}",
        "content-type": "application/grpc",
        "te": "trailers",
        "x-mq-client-id": client,
    }
    return "".join(f"\0{len(key):c}{key}{len(it):c}{it}" for key, it in headers.items()).encode()


def prefixed(message: bytes) -> bytes:
    return b"\0" + len(message).to_bytes(4) + message


def proto(*fields: tuple[int, int | str | bytes]) -> bytes:
    out = []
    for number, value in fields:
        if isinstance(value, int):
            out += [unsigned(number << 3), unsigned(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            out += [unsigned(number << 3 | 2), unsigned(len(data)), data]
    return b"".join(out)


def resource(name: str) -> bytes:
    return proto((2, name))


def message(topic: str, body: bytes, encoding: int = IDENTITY) -> bytes:
    """A SendMessage request. Several of them joined are a batch."""
    system = proto((3, "01" + "7F000001" * 4), (5, encoding), (6, 1))
    return proto((1, proto((1, resource(topic)), (3, system), (4, body))))


def receive(topic: str, wait_seconds: int, count: int = 1) -> bytes:
    queue, everything = proto((1, resource(topic))), proto((1, 1), (2, "*"))
    invisible, wait = proto((1, 300)), proto((1, wait_seconds))
    return proto(
        (1, resource(topic)), (2, queue), (3, everything), (4, count), (5, invisible), (7, wait)
    )


def heartbeat(group: str) -> bytes:
    return proto((1, resource(group)), (2, 3))


def answer(reply: bytes, *codes: int) -> bytes:
    """A reply whose status has one of `codes`, or without any, is OK."""

    def varint(reader: Reader) -> int:
        byte = reader.take(1)[0]
        return byte if byte < 128 else byte - 128 + (varint(reader) << 7)

    messages = Reader(reply)
    while messages.at < len(reply):
        messages.take(1)
        fields = Reader(messages.blob())
        # In every reply the status is field 1, and in the status the code is.
        if fields.take(1) == b"\x0a":
            status = Reader(fields.take(varint(fields)))
            status.take(1)
            code = varint(status)
            expect(code in (codes or (OK,)), f"RocketMQ's code {code}: {status.data[6:]!r}")
            return reply
    raise BadAnswerError("a reply has no status")


class GrpcLink(Link):
    """For one task at a time. It reads only while that waits for an answer or for room to send."""

    def __init__(self) -> None:
        super().__init__(is_wire=False)
        self.settings: dict[int, int] = {}
        self.last_stream = -1
        # The bytes that may be sent on each open stream, and at 0 on the connection.
        self.windows = {0: FIRST_WINDOW}
        self.replies: dict[int, list[bytes]] = {}
        self.finished: deque[bytes] = deque()

    async def greet(self, window: int) -> None:
        """`window` is how much of each reply the server may send."""
        settings = frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW, window))
        more = frame(WINDOW_UPDATE, 0, 0, (WINDOW_MAX - FIRST_WINDOW).to_bytes(4))
        await self.send(PREFACE + settings + more + frame(PING, 0, 0, bytes(8)))
        while await self.take_frame() != PING:
            pass

    async def take_frame(self) -> int:
        head = await self.read(9)
        kind, flags, stream = head[3], head[4], int.from_bytes(head[5:])
        payload = await self.read(int.from_bytes(head[:3]))
        expect(kind != GO_AWAY, f"the broker went away: {payload[4:]!r}")
        if kind == SETTINGS and not flags & ACK:
            self.settings |= struct.iter_unpack(">HI", payload)
            await self.send(frame(SETTINGS, ACK, 0))
        elif kind == WINDOW_UPDATE and stream in self.windows:
            self.windows[stream] += int.from_bytes(payload)
        elif stream in self.replies:
            expect(kind != RESET, f"a stream was reset with {int.from_bytes(payload)}")
            self.replies[stream].append(payload if kind == DATA else b"")
            if flags & END_STREAM:
                self.finished.append(b"".join(self.replies.pop(stream)))
                del self.windows[stream]
                Link.answered += 1
        return kind

    def streams_max(self) -> int:
        expect(STREAMS_MAX in self.settings, "the broker sets no limit on streams")
        return self.settings[STREAMS_MAX]

    def next_stream(self) -> int:
        self.last_stream += 2
        return self.last_stream

    async def start(self, block: bytes, data: bytes, flags: int = END_STREAM) -> None:
        """Opens a stream, and sends `data` as flow control allows."""
        while len(self.replies) >= self.streams_max():
            await self.take_frame()
        stream, rest = self.next_stream(), memoryview(data)
        self.windows[stream] = self.settings.get(INITIAL_WINDOW, FIRST_WINDOW)
        self.replies[stream] = []
        head = frame(HEADERS, END_HEADERS, stream, block)
        while rest and stream in self.windows:
            size = min(len(rest), FRAME_BYTES, self.windows[0], self.windows[stream])
            piece, rest = bytes(rest[:size]), rest[size:]
            self.windows[0] -= size
            self.windows[stream] -= size
            await self.send(
                head + (frame(DATA, 0 if rest else flags, stream, piece) if size else b"")
            )
            head = b""
            if not size:
                await self.take_frame()

    async def next_reply(self) -> bytes:
        """The data of whichever stream ends first."""
        while not self.finished:
            await self.take_frame()
        return self.finished.popleft()


class GrpcListener(Listener):
    def new_link(self) -> Link:
        return GrpcLink()


async def dial(listener: Listener, count: int, window: int = WINDOW_MAX) -> list[GrpcLink]:
    links = []
    for _ in range(count):
        link = await listener.connect()
        assert isinstance(link, GrpcLink)
        await link.greet(window)
        links.append(link)
    return links
