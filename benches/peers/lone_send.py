"""One message at a time over remoting and over Wire v2, from the same minimal client."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

from neighbourhood import wire
from suite import remoting
from suite.raw import HELLO, PUBLISH, frame
from suite.rig import PATIENCE_SECONDS, Broker, Row, UnmeasuredError, interleave, times

SIZE, RUN_SECONDS, TARGET = 100, 0.4, 1.15


@dataclass(frozen=True)
class Protocol:
    # Also the name of its topic.
    listener: str
    hello: bytes
    request: bytes
    reply_size: Callable[[bytes], int]
    is_ack: Callable[[bytes], bool]


REMOTING = Protocol(
    "rocketmq",
    b"",
    remoting.send("rocketmq", os.urandom(SIZE)),
    lambda reply: 4 + int.from_bytes(reply[:4]),
    lambda reply: remoting.split(reply[4:])[0] == 0,
)
WIRE = Protocol(
    "wire",
    HELLO,
    frame(PUBLISH, wire.messages("wire", [os.urandom(SIZE)])),
    lambda reply: 32 + int.from_bytes(reply[20:24]),
    lambda reply: b'"OK"' in reply,
)


class Sender:
    """It polls its socket, since the time to wake would be added to both sides of the ratio."""

    def __init__(self, broker: Broker, protocol: Protocol) -> None:
        broker.cli(f"topic create {protocol.listener} --partitions 1")
        host, port = broker.addresses[protocol.listener].rsplit(":", 1)
        self.link = broker.rig.enter_context(socket.create_connection((host, int(port))))
        self.link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.link.setblocking(False)
        self.protocol, self.sent = protocol, 0
        if protocol.hello:
            self.call(protocol.hello)

    def call(self, request: bytes) -> tuple[float, bytes]:
        reply, began = b"", time.perf_counter()
        self.link.sendall(request)
        while len(reply) < self.protocol.reply_size(reply):
            reply += self.read(began + PATIENCE_SECONDS)
        return time.perf_counter() - began, reply

    def read(self, deadline: float) -> bytes:
        while time.perf_counter() < deadline:
            try:
                if part := self.link.recv(4096):
                    return part
                break
            except BlockingIOError:
                # A kernel thread on this core may have to finish the broker's write.
                os.sched_yield()
        raise UnmeasuredError(f"no answer over {self.protocol.listener}")

    def p50_us(self, seconds: float) -> float:
        """Replies are checked afterwards, so that both protocols send at the same pace."""
        calls, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            calls.append(self.call(self.protocol.request))
        for _, reply in calls:
            if not self.protocol.is_ack(reply):
                raise UnmeasuredError(f"a message was refused: {reply!r}")
        self.sent += len(calls)
        return 1e6 * median(wait for wait, _ in calls)


def lone_send(broker: Broker) -> Row:
    senders = [Sender(broker, it) for it in (REMOTING, WIRE)]
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [broker.rig.load_core])
    try:
        ours, theirs = interleave(*(partial(it.p50_us, RUN_SECONDS) for it in senders))
    finally:
        os.sched_setaffinity(0, own)
    for sender in senders:
        if broker.partitions(sender.protocol.listener)[0]["end"] != sender.sent:
            raise UnmeasuredError(f"messages sent over {sender.protocol.listener} are missing")
    return times("A lone send's p50, to Wire v2's", ours, theirs, TARGET)
