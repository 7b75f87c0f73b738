"""kafka-python, with no api_version: it infers the broker's release. See ../README.md."""

import logging
from functools import partial

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import ConfigResource
from kafka.errors import BrokerResponseError

import lines


def produce(bootstrap, topic, settings):
    producer = KafkaProducer(bootstrap_servers=bootstrap.split(","), **settings)

    def acknowledged(line, stored):
        lines.say_ack(line, stored.partition, stored.offset)

    for line, (record, timestamp) in enumerate(lines.records()):
        future = producer.send(topic, timestamp_ms=timestamp, **record)
        future.add_callback(partial(acknowledged, line))
        future.add_errback(partial(lines.say, "failed", line))
    producer.close()


def consume(bootstrap, topic, group, settings):
    consumer = KafkaConsumer(
        topic,
        bootstrap_servers=bootstrap.split(","),
        group_id=group,
        auto_offset_reset="earliest",
        **settings,
    )
    running = lines.input_is_open()
    while running():
        for batch in consumer.poll(timeout_ms=1000).values():
            for it in batch:
                lines.say_record(
                    it.partition, it.offset, it.timestamp, it.key, it.value, it.headers
                )
    consumer.close()


def answer(client, request):
    match request:
        case ["create", topic, count, key, value]:
            client.create_topics({topic: {"num_partitions": int(count), "configs": {key: value}}})
        case ["grow", topic, count]:
            client.create_partitions({topic: int(count)})
        case ["delete", topic]:
            client.delete_topics([topic])
        case ["set", topic, key, value]:
            client.alter_configs([ConfigResource("topic", topic, {key: value})])
        case ["delete-group", group]:
            client.delete_groups([group])
        case ["topics"]:
            return client.list_topics()
        case ["groups"]:
            return [group["group_id"] for group in client.list_groups()]
        case ["partitions", topic]:
            return [len(client.describe_topics([topic])[0]["partitions"])]
        case ["members", group]:
            return [len(client.describe_groups([group])[group]["members"])]
        case ["config", topic, key]:
            configs = client.describe_configs([ConfigResource("topic", topic)])
            return [configs["topic"][topic][key]["value"]]
        case ["committed", group, topic]:
            offsets = client.list_group_offsets(group)[group].items()
            return [sum(it.offset for partition, it in offsets if partition.topic == topic)]
        case ["release"]:
            consumer = KafkaConsumer(bootstrap_servers=client.config["bootstrap_servers"])
            consumer.close()
            return consumer.config["api_version"]
        case _:
            raise ValueError(request)
    return []


def admin(bootstrap, settings):
    client = KafkaAdminClient(bootstrap_servers=bootstrap.split(","), **settings)
    for request in lines.requests():
        try:
            lines.say("ok", *answer(client, request))
        except BrokerResponseError as error:
            lines.say("refused", error.errno)
    client.close()


logging.basicConfig(level=logging.WARNING)
lines.main(produce, consume, admin)
