"""Keeps the peers, which have no passwords, off every network but loopback."""

from __future__ import annotations

import ipaddress
import os
import subprocess
import sys

from suite.rig import UnmeasuredError

MARK = "COMPARE_IS_ISOLATED"


def words_of(*command: str) -> list[list[str]]:
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [line.split() for line in said.splitlines()]


def is_isolated() -> bool:
    return MARK in os.environ


def isolate() -> None:
    """Starts this script again in a new network namespace, and returns in that one."""
    if not is_isolated():
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", "--net", *as_root, sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {MARK: "1"})
    words_of("ip", "link", "set", "lo", "up")
    require_isolation()


def require_isolation() -> None:
    if [words[0] for words in words_of("ip", "-brief", "link", "show", "up")] != ["lo"]:
        raise UnmeasuredError("this network namespace has more than loopback")


def listeners_off_loopback(pid: int) -> list[int]:
    """The TCP and UDP ports on which a process listens at any other address."""
    ports = []
    options = ("--no-header", "--listening", "--numeric", "--tcp", "--udp", "--processes")
    for words in words_of("ss", *options):
        host, port = words[4].rsplit(":", 1)
        if f"pid={pid}," in "".join(words[6:]) and not is_loopback(host):
            ports.append(int(port))
    return ports


def is_loopback(host: str) -> bool:
    """`host` is as `ss` prints it. Java's IPv4 addresses are mapped into IPv6."""
    address = host.split("%")[0].strip("[]").removeprefix("::ffff:")
    return address != "*" and ipaddress.ip_address(address).is_loopback
