"""librdkafka, through confluent-kafka. See ../README.md."""

import sys
import threading
import time
from functools import partial

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

import lines

ABORT_EVERY = 4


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


def insist(call, *arguments):
    while True:
        try:
            return call(*arguments)
        except KafkaException as error:
            if not error.args[0].retriable():
                raise


def copy(producer, generation, messages, output):
    ends = {}
    for message in messages:
        producer.produce(output, key=message.value(), value=message.value())
        ends[message.topic(), message.partition()] = message.offset() + 1
    producer.flush()
    offsets = [TopicPartition(*place, offset) for place, offset in ends.items()]
    insist(producer.send_offsets_to_transaction, offsets, generation)


def rewind(consumer):
    for commit in insist(consumer.committed, consumer.assignment()):
        if commit.offset < 0:
            commit.offset = OFFSET_BEGINNING
        consumer.seek(commit)


def transform(bootstrap, source, output, group, settings):
    common = {"bootstrap.servers": bootstrap}
    producing = {
        "transactional.id": settings.pop("transactional.id"),
        # A timeout fences the worker, and a busy machine must not cause one.
        "transaction.timeout.ms": 600_000,
        # Closing a connection ends the hang that docs/transactions.md describes.
        "connections.max.idle.ms": 10_000,
    }
    producer = Producer({**common, **producing})
    ours = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    consumer = Consumer({**common, **ours, **settings})
    insist(producer.init_transactions)
    consumer.subscribe([source])
    running, count = lines.input_is_open(), 0
    while running():
        message = consumer.poll(0.1)
        if message is None or message.error():
            continue
        # Taken now, so that a rebalance during the next polls gets the offsets refused.
        generation = consumer.consumer_group_metadata()
        messages = [message]
        while len(messages) < 500 and (message := consumer.poll(0)) is not None:
            if not message.error():
                messages.append(message)
        count += 1
        producer.begin_transaction()
        try:
            copy(producer, generation, messages, output)
            if count % ABORT_EVERY:
                insist(producer.commit_transaction)
                continue
        except KafkaException as error:
            print(error, file=sys.stderr)
        # This raises if the error was fatal.
        insist(producer.abort_transaction)
        rewind(consumer)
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
        case ["set-scram", user, bits, iterations, password]:
            info = ScramCredentialInfo(ScramMechanism[f"SCRAM_SHA_{bits}"], int(iterations))
            upsertion = UserScramCredentialUpsertion(user, info, password.encode())
            result(client.alter_user_scram_credentials([upsertion]))
        case ["scram", user]:
            infos = result(client.describe_user_scram_credentials([user])).scram_credential_infos
            return [f"{it.mechanism.name[-3:]}:{it.iterations}" for it in infos]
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


lines.main(produce, consume, transform, admin)
