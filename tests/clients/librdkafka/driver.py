"""librdkafka, through confluent-kafka. See ../README.md."""

import sys
import threading
import time
from functools import partial

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, Producer
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)

import lines


def produce(bootstrap, topic, settings):
    producer = Producer({"bootstrap.servers": bootstrap, **settings})

    def report(line, error, message):
        if error:
            lines.say("failed", line, error.name())
        else:
            lines.say_ack(line, message.partition(), message.offset())

    def send_all():
        for line, (record, timestamp) in enumerate(lines.records()):
            done = partial(report, line)
            while True:
                try:
                    producer.produce(topic, timestamp=timestamp, on_delivery=done, **record)
                    break
                except BufferError:
                    time.sleep(0.01)

    # This thread only takes reports, so that each is timed as it arrives.
    sender = threading.Thread(target=send_all, daemon=True)
    sender.start()
    while sender.is_alive():
        producer.poll(0.05)
    producer.flush()


def consume(bootstrap, topic, group, settings):
    ours = {"bootstrap.servers": bootstrap, "group.id": group, "auto.offset.reset": "earliest"}
    consumer = Consumer({**ours, **settings})

    def moved(how, _, partitions):
        for each in partitions:
            lines.say(how, each.partition)

    consumer.subscribe(
        [topic], on_assign=partial(moved, "assigned"), on_revoke=partial(moved, "revoked")
    )
    running = lines.input_is_open()
    while running():
        message = consumer.poll(0.1)
        if message is None:
            continue
        if error := message.error():
            if error.fatal():
                raise KafkaException(error)
            print(error, file=sys.stderr)
            continue
        lines.say_record(
            message.partition(),
            message.offset(),
            message.timestamp()[1],
            message.key(),
            message.value(),
            message.headers(),
        )
    consumer.close()


def result(futures):
    (future,) = futures.values()
    return future.result()


def answer(client, request):
    match request:
        case ["create", topic, count, key, value]:
            result(client.create_topics([NewTopic(topic, int(count), config={key: value})]))
        case ["grow", topic, count]:
            result(client.create_partitions([NewPartitions(topic, int(count))]))
        case ["delete", topic]:
            result(client.delete_topics([topic]))
        case ["set", topic, key, value]:
            entry = ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)
            resource = ConfigResource("topic", topic, incremental_configs=[entry])
            result(client.incremental_alter_configs([resource]))
        case ["delete-group", group]:
            result(client.delete_consumer_groups([group]))
        case ["topics"]:
            return client.list_topics().topics
        case ["groups"]:
            return [group.group_id for group in client.list_consumer_groups().result().valid]
        case ["partitions", topic]:
            return [len(client.list_topics(topic).topics[topic].partitions)]
        case ["members", group]:
            return [len(result(client.describe_consumer_groups([group])).members)]
        case ["config", topic, key]:
            return [result(client.describe_configs([ConfigResource("topic", topic)]))[key].value]
        case ["committed", group, topic]:
            found = client.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
            return [sum(it.offset for it in result(found).topic_partitions if it.topic == topic)]
        case _:
            raise ValueError(request)
    return []


def admin(bootstrap, settings):
    client = AdminClient({"bootstrap.servers": bootstrap, **settings})
    for request in lines.requests():
        try:
            lines.say("ok", *answer(client, request))
        except KafkaException as error:
            lines.say("refused", error.args[0].code())


lines.main(produce, consume, admin)
