"""Queues on one broker core: POP and ACK, the latency to a waiting worker, and idle waiters."""

from __future__ import annotations

import resource
import socket
import struct
import time
from collections.abc import Iterator
from statistics import median

from .rig import Broker, Rig, Row, Target, UnmeasuredError, column, wait_until

NEGOTIATE, POP = 46, 0x4300
WAITERS = 10_000


def pop_and_ack(rig: Rig) -> Iterator[Row]:
    flags = "--queue --batch 100 --in-flight 64 --consumers 16 --backlog --max-bytes 400MB"
    runs = [rig.bench(f"{flags} --no-floor") for _ in range(3)]
    rates = [rate / 1e3 for rate in column(runs, "consumed", "records_per_second")]
    yield Row("POP and ACK, 100 B in hundreds: messages a second", rates, " k", at_least=500)


def waiting_worker(rig: Rig) -> Iterator[Row]:
    """Both latencies count from the schedule, so the load's own lateness is taken off both."""

    def p50(flags: str, key: str) -> float:
        run = rig.bench(f"--rate 500 --warmup 200ms --duration 2s --no-floor {flags}")
        return float(run[key]["p50"] - run["send_delay_us"]["p50"])

    runs = [
        (p50("--queue --consumers 1", "end_to_end_latency_us"), p50("", "ack_latency_us"))
        for _ in range(3)
    ]
    whole, acks = zip(*runs, strict=True)
    note = f"{median(whole):.0f} against {median(acks):.0f} us"
    ratios = [one / two for one, two in runs]
    yield Row("Publish to a waiting worker: p50 to a plain ack's", ratios, "x", 3, note=note)


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def frame(command: int, payload: bytes) -> bytes:
    kind, flags, request = (1, 0, 0) if command == NEGOTIATE else (3, 1, 1)
    head = struct.pack(">4sHBBHHQ", b"CRS2", 2, kind, flags, command, 0, request)
    return head + struct.pack(">III", len(payload), len(payload), crc32c(payload)) + payload


def fields(**named: str) -> bytes:
    texts = [text.encode() for pair in named.items() for text in pair]
    head = struct.pack(">4sHHH", b"CRQ2", 2, 0, len(named))
    return head + b"".join(struct.pack(">I", len(text)) + text for text in texts)


def idle_waiters(rig: Rig) -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < WAITERS + 1000:
        raise UnmeasuredError(f"the descriptor limit of {most} is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    broker = Broker(rig, f"broker.max_connections = {WAITERS + 100}")
    broker.cli("topic create t")
    broker.cli("pop t --group g")
    hello = frame(NEGOTIATE, struct.pack(">HHHB", 2, 2, 1, 0))
    hello += frame(POP, fields(topic="t", group="g", wait_ms="300000"))
    host, port = broker.addresses["wire"].rsplit(":", 1)
    for _ in range(WAITERS):
        rig.enter_context(socket.create_connection((host, int(port)))).sendall(hello)
    wait_until("they all wait", lambda: broker.metric("queue_waiters") == WAITERS)
    before, seconds = broker.cpu_seconds(), 12
    time.sleep(seconds)
    share = 100 * (broker.cpu_seconds() - before) / seconds
    if broker.metric("queue_waiters") != WAITERS:
        raise UnmeasuredError("some waiters have left")
    note = f"{broker.peak_memory_mib():.0f} MiB"
    yield Row("10,000 idle waiters: CPU", [share], "%", 1, note=note)


TARGETS: list[Target] = [pop_and_ack, waiting_worker, idle_waiters]
