// The driver for KafkaJS. See ../README.md.
import { once } from "node:events";
import process from "node:process";
import { createInterface } from "node:readline";

import kafkajs from "kafkajs";

const { ConfigResourceTypes, Kafka, logLevel } = kafkajs;
const TOPIC_ALREADY_EXISTS = 36;

const [mode, bootstrap, ...names] = process.argv.slice(2);
const kafka = new Kafka({
  brokers: bootstrap.split(","),
  logLevel: logLevel.WARN,
  logCreator: () => (entry) => process.stderr.write(`${JSON.stringify(entry.log)}\n`),
});

const say = (...fields) => process.stdout.write(`${fields.map((it) => it ?? "NULL").join("\t")}\n`);
const nullable = (text) => (text === "NULL" ? null : text);

async function* requests() {
  for await (const line of createInterface({ input: process.stdin })) {
    yield line.split("\t");
  }
}

async function produce(topic) {
  const producer = kafka.producer();
  await producer.connect();
  let line = 0;
  for await (const [timestamp, key, value, pairs] of requests()) {
    const headers = Object.fromEntries(pairs ? pairs.split(",").map((it) => it.split("=")) : []);
    const messages = [{ timestamp, key: nullable(key), value: nullable(value), headers }];
    try {
      const [{ partition, baseOffset }] = await producer.send({ topic, messages });
      say("ack", line, partition, baseOffset, Date.now());
    } catch (error) {
      say("failed", line, error);
    }
    line += 1;
  }
  await producer.disconnect();
}

async function consume(topic, groupId) {
  const consumer = kafka.consumer({ groupId });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message: { offset, timestamp, key, value, headers } }) => {
      const pairs = Object.entries(headers).map(([name, data]) => `${name}=${data}`);
      say("record", partition, offset, timestamp, key, value, pairs.join(","));
    },
  });
  await once(process.stdin.resume(), "end");
  await consumer.disconnect();
}

const resource = (name) => ({ type: ConfigResourceTypes.TOPIC, name });

/** Each returns the answer's fields, or nothing. */
const commands = (client) => ({
  async create(topic, count, name, value) {
    const topics = [{ topic, numPartitions: Number(count), configEntries: [{ name, value }] }];
    if (!(await client.createTopics({ topics }))) {
      throw Object.assign(new Error("it exists"), { code: TOPIC_ALREADY_EXISTS });
    }
  },
  async grow(topic, count) {
    await client.createPartitions({ topicPartitions: [{ topic, count: Number(count) }] });
  },
  async delete(topic) {
    await client.deleteTopics({ topics: [topic] });
  },
  async set(topic, name, value) {
    const resources = [{ ...resource(topic), configEntries: [{ name, value }] }];
    await client.alterConfigs({ resources });
  },
  async "delete-group"(group) {
    await client.deleteGroups([group]);
  },
  topics: () => client.listTopics(),
  groups: async () => (await client.listGroups()).groups.map((group) => group.groupId),
  async partitions(topic) {
    return [(await client.fetchTopicMetadata({ topics: [topic] })).topics[0].partitions.length];
  },
  members: async (group) => [(await client.describeGroups([group])).groups[0].members.length],
  async config(topic, name) {
    const { resources } = await client.describeConfigs({ resources: [resource(topic)] });
    return [resources[0].configEntries.find((entry) => entry.configName === name).configValue];
  },
  async committed(groupId, topic) {
    const [{ partitions }] = await client.fetchOffsets({ groupId, topics: [topic] });
    return [partitions.reduce((sum, { offset }) => sum + Math.max(Number(offset), 0), 0)];
  },
});

async function admin() {
  const client = kafka.admin();
  await client.connect();
  for await (const [command, ...words] of requests()) {
    try {
      say("ok", ...((await commands(client)[command](...words)) ?? []));
    } catch (error) {
      const code = error.code ?? (error.errors?.[0] ?? error.cause)?.code;
      if (typeof code !== "number") throw error;
      say("refused", code);
    }
  }
  await client.disconnect();
}

await { produce, consume, admin }[mode](...names);
// After it has reconnected, KafkaJS can leave a socket open that keeps the process alive.
process.exit();
