"""RocketMQ's gRPC SDK for Python. See ../rocketmq.md."""

import os
import shutil
import sys
import threading
import time

import rocketmq
from rocketmq.grpc_protocol import FilterType

from lines import requests, say

PROPERTY = "property."
clients = {}


def report(id, kind, fields):
    say(id, kind, *(f"{key}={value}" for key, value in fields.items() if value is not None))


def describe(message):
    return {
        "id": message.message_id,
        "topic": message.topic,
        "body": message.body.decode(),
        "tag": message.tag,
        "keys": " ".join(message.keys),
        "order": message.message_group,
        "attempt": message.delivery_attempt,
        "corrupted": str(message.corrupted).lower(),
    } | {PROPERTY + name: value for name, value in message.properties.items()}


def connection(keys):
    if "trust" in keys:
        shutil.copy(keys["trust"], os.environ["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"])
    credentials = rocketmq.Credentials(keys.get("access_key"), keys.get("secret_key"))
    return rocketmq.ClientConfiguration(keys["address"], credentials, request_timeout=30)


def tls(keys):
    return {"tls_enable": keys["tls"] == "true"} if "tls" in keys else {}


def producer(id, keys):
    class Checker(rocketmq.TransactionChecker):
        def check(self, message):
            report(id, "check", describe(message))
            return rocketmq.TransactionResolution.Value(keys["check"].upper())

    checker = Checker() if "check" in keys else None
    client = rocketmq.Producer(connection(keys), [keys["topic"]], checker, **tls(keys))
    client.startup()
    clients[id] = client


def new_message(keys):
    message = rocketmq.Message()
    for key, value in keys.items():
        match key:
            case "client" | "half":
                pass
            case "topic" | "tag":
                setattr(message, key, value)
            case "body":
                message.body = value.encode()
            case "keys":
                for word in value.split():
                    message.keys = word
            case "order":
                message.message_group = value
            case "deliver_at":
                # The SDK takes whole seconds, so round up.
                message.delivery_timestamp = (int(value) + 999) // 1000
            case _ if key.startswith(PROPERTY):
                message.add_property(key.removeprefix(PROPERTY), value)
            case _:
                raise NotImplementedError(key)
    return message


def send(_, keys):
    client = clients[keys["client"]]
    transaction = client.begin_transaction() if "half" in keys else None
    receipt = client.send(new_message(keys), transaction)
    if keys.get("half") == "commit":
        transaction.commit()
    elif keys.get("half") == "rollback":
        transaction.rollback()
    return {"id": receipt.message_id, "offset": receipt.offset, "handle": receipt.recall_handle}


def recall(_, keys):
    clients[keys["client"]].recall_message(keys["topic"], keys["handle"])


def succeeds(id, keys, message):
    report(id, "message", describe(message))
    return message.body.decode() != keys.get("fail")


def receive_until_closed(id, keys):
    while client := clients.get(id):
        try:
            for message in client.receive(1, int(keys.get("invisible_ms", 30_000)) // 1000) or []:
                if succeeds(id, keys, message):
                    client.ack(message)
                else:
                    client.change_invisible_duration(message, 1)
        except Exception as error:
            print(f"consumer {id}: {error!r}", file=sys.stderr)
            time.sleep(0.2)


def consumer(id, keys):
    class Listener(rocketmq.MessageListener):
        def consume(self, message):
            results = rocketmq.ConsumeResult
            return results.SUCCESS if succeeds(id, keys, message) else results.FAILURE

    if "sql" in keys:
        subscription = {keys["topic"]: rocketmq.FilterExpression(keys["sql"], FilterType.SQL)}
    else:
        subscription = {keys["topic"]: rocketmq.FilterExpression(keys.get("tags", "*"))}
    member, kind = (connection(keys), keys["group"]), keys.get("kind", "push")
    if kind == "push":
        client = rocketmq.PushConsumer(*member, Listener(), subscription, **tls(keys))
    elif kind == "simple":
        client = rocketmq.SimpleConsumer(*member, subscription, await_duration=5, **tls(keys))
    else:
        raise NotImplementedError(kind)
    client.startup()
    clients[id] = client
    if kind == "simple":
        threading.Thread(target=receive_until_closed, args=(id, keys)).start()


def close(_, keys):
    clients.pop(keys["client"]).shutdown()


COMMANDS = {it.__name__: it for it in (producer, send, recall, consumer, close)}


def answer(id, command, *pairs):
    try:
        report(id, "ok", COMMANDS[command](id, dict(it.split("=", 1) for it in pairs)) or {})
    except Exception as error:
        report(id, "failed", {"why": " ".join(f"{type(error).__name__}: {error}".split())})


for words in requests():
    threading.Thread(target=answer, args=words).start()
os._exit(0)
