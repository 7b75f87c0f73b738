"""The cost of users and ACLs."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator

from .raw import AUTH, HELLO, dial, fields, frame
from .rig import (
    BULK,
    KAFKA,
    Broker,
    Report,
    Rig,
    Row,
    Target,
    UnmeasuredError,
    acks,
    interleave,
    share,
    times,
)

CHANGE_ACLS = 0x4504
HEADER_BYTES = 32
ACLS = 10_000
TOKEN = "bench-token"
TOPIC = "team.5000.orders"


def acl(number: int) -> dict[str, object]:
    """All are the load's own user's, and share their beginning with its topic."""
    rule = {"resource": "topic", "name": f"team.{number}.", "prefix": True}
    return rule | {"user": "app", "host": "*", "operation": "all", "effect": "allow"}


def add_acls(broker: Broker) -> None:
    requests = [HELLO, frame(AUTH, fields(principal="admin", token=TOKEN))]
    for first in range(0, ACLS, 250):
        some = json.dumps([acl(number) for number in range(first, first + 250)])
        requests.append(frame(CHANGE_ACLS, fields(action="add", acls=some)))
    with dial(broker) as link, link.makefile("rb") as replies:
        for request in requests:
            link.sendall(request)
            (length,) = struct.unpack_from(">I", replies.read(HEADER_BYTES), 20)
            reply = replies.read(length)
            if request is not HELLO and not reply.startswith(b"OK"):
                raise UnmeasuredError(f"the ACLs were refused: {reply!r}")


def secured(rig: Rig) -> tuple[Broker, str]:
    """A broker whose user has nothing but ACLs, and the flags that log in as that user."""
    token = rig.dir / "token"
    token.write_text(TOKEN)
    users = ", ".join(
        f'{{ name = "{name}", token_file = "{token}", permissions = {permissions} }}'
        for name, permissions in (("admin", '["admin"]'), ("app", "[]"))
    )
    broker = Broker(rig, f"security.users = [{users}]")
    add_acls(broker)
    return broker, f"--user app --token-file {token}"


def lone_acks(rig: Rig, protocol: str) -> list[list[Report]]:
    plain, (secure, login) = Broker(rig.another()), secured(rig.another())

    def load(duration: str) -> str:
        return f"--topic {TOPIC} --duration {duration} {protocol}"

    plain.bench(load("3s"))
    secure.bench(f"{load('3s')} {login}")
    brief = load("500ms")
    return interleave(lambda: plain.bench(brief), lambda: secure.bench(f"{brief} {login}"))


def batches(rig: Rig, protocol: str) -> list[list[Report]]:
    def run(has_users: bool) -> Report:
        with Rig(rig.binary, rig.dir) as own:
            broker, login = secured(own) if has_users else (Broker(own), "")
            return broker.bench(f"--topic {TOPIC} {BULK} --max-bytes 1GiB {protocol} {login}")

    return interleave(lambda: run(has_users=False), lambda: run(has_users=True))


def acls(rig: Rig) -> Iterator[Row]:
    for name, protocol in ("Wire v2", ""), ("Kafka", KAFKA):
        with Rig(rig.binary, rig.dir) as own:
            base, runs = lone_acks(own, protocol)
        yield times(f"10,000 ACLs, {name}: ack p50 to open", acks(runs), acks(base), 1.03)
        base, runs = batches(rig, protocol)
        yield share(f"10,000 ACLs, {name}: of open throughput", runs, base, 97)


TARGETS: list[Target] = [acls]
