"""Wire v2 by hand, for crowds of connections that the load generator does not make."""

from __future__ import annotations

import resource
import socket
import struct

from .crc import crc32c
from .rig import Broker, UnmeasuredError

AUTH, PUBLISH, NEGOTIATE, BROWSE_MESSAGES, POP = 1, 10, 46, 55, 0x4300


def frame(command: int, payload: bytes, codec: int = 0, expanded: int | None = None) -> bytes:
    kind, flags, request = (1, 0, 0) if command == NEGOTIATE else (3, 1 + 2 * codec, 1)
    head = struct.pack(">4sHBBHHQ", b"CRS2", 2, kind, flags, command, 0, request)
    sizes = len(payload), expanded or len(payload)
    return head + struct.pack(">III", *sizes, crc32c(payload)) + payload


def fields(**named: str | bytes) -> bytes:
    texts = [it.encode() if isinstance(it, str) else it for pair in named.items() for it in pair]
    head = struct.pack(">4sHHH", b"CRQ2", 2, 0, len(named))
    return head + b"".join(struct.pack(">I", len(text)) + text for text in texts)


HELLO = frame(NEGOTIATE, struct.pack(">HHHB", 2, 2, 1, 0))


def allow_descriptors(count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + 1000:
        raise UnmeasuredError(f"the descriptor limit of {most} is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def dial(broker: Broker) -> socket.socket:
    host, port = broker.addresses["wire"].rsplit(":", 1)
    return socket.create_connection((host, int(port)))
