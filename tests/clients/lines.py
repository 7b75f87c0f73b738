"""The command line and the lines of text that the Python drivers share. See README.md."""

import sys
import threading
import time

_output = threading.Lock()


def say(*fields):
    with _output:
        print("\t".join(map(str, fields)), flush=True)


def requests():
    return (line.rstrip("\n").split("\t") for line in sys.stdin)


def records():
    """Yields the arguments of a send, which both libraries spell alike, and its timestamp."""

    def nullable(text):
        return None if text == "NULL" else text.encode()

    for timestamp, key, value, headers in requests():
        pairs = (header.split("=", 1) for header in headers.split(",") if header)
        headers = [(name, text.encode()) for name, text in pairs]
        yield {"key": nullable(key), "value": nullable(value), "headers": headers}, int(timestamp)


def say_ack(line, partition, offset):
    say("ack", line, partition, offset, time.time_ns() // 1_000_000)


def say_record(partition, offset, timestamp, key, value, headers):
    def shown(data):
        return "NULL" if data is None else data.decode()

    headers = ",".join(f"{name}={shown(data)}" for name, data in headers or [])
    say("record", partition, offset, timestamp, shown(key), shown(value), headers)


def input_is_open():
    """Returns a function that is true until standard input ends."""
    reader = threading.Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    return reader.is_alive


def main(*modes):
    mode, *rest = sys.argv[1:]
    settings = dict(word.split("=", 1) for word in rest if "=" in word)
    run = {function.__name__: function for function in modes}[mode]
    run(*(word for word in rest if "=" not in word), settings)
