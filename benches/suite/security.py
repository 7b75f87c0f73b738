"""The cost of TLS and of idle connections, and what rude clients do to a polite one."""

from __future__ import annotations

import os
import socket
import ssl
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

from .cgroup import Cgroup
from .raw import BROWSE_MESSAGES, HELLO, PUBLISH, allow_descriptors, dial, fields, frame
from .rig import (
    BULK,
    MIB,
    Broker,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    acks,
    interleave,
    on_new_brokers,
    output,
    share,
    times,
    wait_until,
)

IDLE = 10_000
RUDE = 1_000
MEMORY_MIB = 256
IDLE_MEMORY_MIB = 512
# What a shard with that memory takes: a fifth of its share.
LARGEST_FRAME = 44 * MIB


def certify(rig: Rig) -> list[str]:
    """Makes a certificate that is its own authority, and gives the settings that use it."""
    words = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -days 1 "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        "-keyout key.pem -out cert.pem"
    )
    subprocess.run(["openssl", *words.split()], cwd=rig.dir, check=True, capture_output=True)
    return [f'security.tls_{name}="{rig.dir}/{name}.pem"' for name in ("cert", "key")]


def capped_broker(rig: Rig, *settings: str, mib: int = MEMORY_MIB) -> tuple[Broker, str]:
    """A broker in a memory cgroup below ours, if one can be made, and a note that says which."""
    # A cgroup also counts the kernel's socket buffers, which are in no budget.
    cap_mib = mib * 4 // 3
    group = Cgroup.make(rig, cap_mib)
    broker = Broker(rig, f'broker.memory = "{mib}MiB"', *settings)
    if group and group.admit(broker.process.pid):
        return broker, f"in a cgroup of {cap_mib} MiB"
    return broker, "no cgroup could be made"


def tls(rig: Rig) -> Iterator[Row]:
    secure = "".join(f" --broker-set {it}".replace('"', "") for it in certify(rig))
    plain = f"{BULK} --max-bytes 1GiB"
    base, runs = on_new_brokers(rig, plain, f"{plain} {secure} --tls-ca {rig.dir}/cert.pem")
    yield share("TLS: of plain throughput", runs, base, 80)


def tls_latency(rig: Rig) -> Iterator[Row]:
    trust, flags = f"--tls-ca {rig.dir}/cert.pem", "--topic t --duration 300ms"
    plain, secure = Broker(rig.another()).warm(), Broker(rig, *certify(rig)).warm(trust)
    base, runs = interleave(lambda: plain.bench(flags), lambda: secure.bench(f"{flags} {trust}"))
    yield times("TLS: ack p50 to plain", acks(runs), acks(base), 1.15)


def idle_connections(rig: Rig) -> Iterator[Row]:
    allow_descriptors(IDLE)
    settings = certify(rig)
    context = ssl.create_default_context(cafile=rig.dir / "cert.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for name, is_secure in ("in clear", False), ("with TLS", True):
        broker, cap = capped_broker(rig, *(settings if is_secure else []), mib=IDLE_MEMORY_MIB)
        before = broker.memory_kib()
        with ExitStack() as crowd:
            for _ in range(IDLE):
                link = dial(broker)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if is_secure:
                    link = context.wrap_socket(link, server_hostname="127.0.0.1")
                crowd.enter_context(link).sendall(HELLO)
                if not link.recv(100):
                    raise UnmeasuredError("a connection was refused")
            each = (broker.memory_kib() - before) / IDLE
        yield Row(f"10,000 idle connections {name}: memory each", [each], " KiB", 16, note=cap)
        broker.process.terminate()
        broker.process.wait()


def rude_clients(rig: Rig) -> Iterator[Row]:
    allow_descriptors(RUDE)
    broker, cap = capped_broker(rig)
    broker.bench("--topic full --size 64KiB --batch 4 --max-bytes 64MiB")
    broker.cli("topic create flooded --set write_quota=1MiB/s")
    stalled = frame(PUBLISH, b"")[:20] + struct.pack(">III", LARGEST_FRAME, LARGEST_FRAME, 0)
    greedy = frame(BROWSE_MESSAGES, fields(topic="full", partition="0", from_offset="0")) * 16

    def p99() -> float:
        run = broker.bench("--topic polite --warmup 200ms --duration 2s")
        return float(run["ack_latency_us"]["p99"])

    def disturbed() -> float:
        with ExitStack() as crowd:
            for number in range(RUDE):
                rest = greedy if number % 2 else stalled + bytes(20_000)
                crowd.enter_context(dial(broker)).sendall(HELLO + rest)
            throttles = broker.metric("write_throttles")
            flood = broker.start_bench("--topic flooded --size 1KiB --batch 64 --in-flight 64")
            wait_until("the quota bites", lambda: broker.metric("write_throttles") > throttles)
            time.sleep(0.5)
            figure = p99()
            # The broker closes those that hold budget which others wait for, a few at a time.
            if (left := broker.metric("connections{")) < 0.9 * RUDE:
                raise UnmeasuredError(f"only {left:.0f} rude clients stayed to the end")
            if flood.poll() is not None:
                raise UnmeasuredError(f"the flood ended: {output(flood)}")
            flood.kill()
        wait_until("they have left", lambda: broker.metric("connections{") == 0)
        os.sync()
        return figure

    runs = [(p99(), disturbed()) for _ in range(5)]
    calm, loud = zip(*runs, strict=True)
    note = f"{median(loud):.0f} against {median(calm):.0f} us"
    ratios = [two / one for one, two in runs]
    yield Row("1,000 rude clients and a flood: p99 to undisturbed", ratios, "x", 3, note=note)
    yield Row("The same: peak memory", [broker.peak_memory_mib()], " MiB", MEMORY_MIB, note=cap)


TARGETS: list[Target] = [tls, tls_latency, idle_connections, rude_clients]
