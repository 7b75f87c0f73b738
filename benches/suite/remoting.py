"""RocketMQ's remoting protocol by hand."""

from __future__ import annotations

import json
import struct
import time

SEND, SEND_BATCH = 310, 320
ONEWAY = 2


def command(code: int, body: bytes = b"", flag: int = 0, **fields: object) -> bytes:
    """With a JSON header, as the Java client writes it."""
    header = {
        "code": code,
        "extFields": {name: str(it) for name, it in fields.items()},
        "flag": flag,
        "language": "JAVA",
        "opaque": 1,
        "serializeTypeCurrentRPC": "JSON",
        "version": 513,
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    return struct.pack(">II", 4 + len(text) + len(body), len(text)) + text + body


def send(topic: str, body: bytes, sys_flag: int = 0, code: int = SEND, **properties: str) -> bytes:
    """To the first queue, with every field that the Java client sends."""
    properties = {"UNIQ_KEY": "7F000001" * 4, "WAIT": "true"} | properties
    text = "".join(f"{name}\1{it}\2" for name, it in properties.items())
    is_batch, now = str(code == SEND_BATCH).lower(), time.time_ns() // 1_000_000
    values = "load", topic, "TBW102", 4, 0, sys_flag, now, 0, text, 0, "false", is_batch, "millrace"
    return command(code, body, 0, **dict(zip("abcdefghijkmn", values, strict=True)))


def split(frame: bytes) -> tuple[int, dict[str, str], bytes]:
    """The code, the fields and the body of a frame without its length. `remark` is a field."""
    end = 4 + int.from_bytes(frame[1:4])
    header = json.loads(frame[4:end])
    fields = (header.get("extFields") or {}) | {"remark": header.get("remark") or ""}
    return header["code"], fields, frame[end:]
