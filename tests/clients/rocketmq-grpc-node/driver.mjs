// RocketMQ's gRPC SDK for Node.js. See ../rocketmq.md.

import { Buffer } from "node:buffer";
import console from "node:console";
import { copyFileSync } from "node:fs";
import process from "node:process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import rocketmq from "rocketmq-client-nodejs";
import definitions from "rocketmq-client-nodejs/proto/apache/rocketmq/v2/definition_pb.js";

const PROPERTY = "property.";
const clients = new Map();

function say(id, kind, fields = {}) {
  const known = Object.entries(fields).filter(([, value]) => (value ?? "") !== "");
  console.log([id, kind, ...known.map((pair) => pair.join("="))].join("\t"));
}

function describe(message) {
  const properties = [...message.properties].map(([name, value]) => [PROPERTY + name, value]);
  return {
    id: message.messageId,
    topic: message.topic,
    body: message.body.toString(),
    tag: message.tag,
    keys: message.keys.join(" "),
    order: message.messageGroup,
    attempt: message.deliveryAttempt,
    offset: message.offset,
    corrupted: message.corrupted ?? false,
    ...Object.fromEntries(properties),
  };
}

function connection(keys) {
  if (keys.trust) copyFileSync(keys.trust, process.env.GRPC_DEFAULT_SSL_ROOTS_FILE_PATH);
  return {
    endpoints: keys.address,
    namespace: "",
    sslEnabled: keys.tls && keys.tls === "true",
    requestTimeout: 30_000,
    sessionCredentials: keys.access_key && {
      accessKey: keys.access_key,
      accessSecret: keys.secret_key,
    },
  };
}

async function producer(id, keys) {
  const checker = keys.check && {
    async check(message) {
      say(id, "check", describe(message));
      return definitions.TransactionResolution[keys.check.toUpperCase()];
    },
  };
  const client = new rocketmq.Producer({ ...connection(keys), topic: keys.topic, checker });
  await client.startup();
  clients.set(id, client);
}

function newMessage({ topic, body, tag, keys, order, deliver_at, ...others }) {
  const properties = new Map();
  for (const [key, value] of Object.entries(others)) {
    if (!key.startsWith(PROPERTY)) throw new Error(`unsupported: ${key}`);
    properties.set(key.slice(PROPERTY.length), value);
  }
  return {
    topic,
    tag,
    properties,
    body: Buffer.from(body),
    keys: keys?.split(" "),
    messageGroup: order,
    deliveryTimestamp: deliver_at && new Date(Number(deliver_at)),
  };
}

async function send(_, { client, half, ...message }) {
  const transaction = half && clients.get(client).beginTransaction();
  const receipt = await clients.get(client).send(newMessage(message), transaction);
  if (half === "commit") await transaction.commit();
  if (half === "rollback") await transaction.rollback();
  return { id: receipt.messageId, offset: receipt.offset, handle: receipt.recallHandle };
}

async function recall(_, keys) {
  await clients.get(keys.client).recallMessage(keys.topic, keys.handle);
}

function succeeds(id, keys, message) {
  say(id, "message", describe(message));
  return message.body.toString() !== keys.fail;
}

async function receiveUntilClosed(id, keys, client) {
  while (clients.has(id)) {
    try {
      for (const message of await client.receive(1, Number(keys.invisible_ms ?? 30_000))) {
        if (succeeds(id, keys, message)) await client.ack(message);
        else await client.changeInvisibleDuration(message, 1000);
      }
    } catch (error) {
      console.error(`consumer ${id}: ${error}`);
      await sleep(200);
    }
  }
}

async function consumer(id, keys) {
  const { ConsumeResult, FilterExpression, PushConsumer, SimpleConsumer } = rocketmq;
  const filter = keys.sql
    ? new FilterExpression(keys.sql, definitions.FilterType.SQL)
    : new FilterExpression(keys.tags ?? "*");
  const subscriptions = new Map([[keys.topic, filter]]);
  const options = { ...connection(keys), consumerGroup: keys.group, subscriptions };
  const consume = (it) => (succeeds(id, keys, it) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE);
  const client = {
    push: () => new PushConsumer({ ...options, messageListener: { consume } }),
    simple: () => new SimpleConsumer({ ...options, awaitDuration: 5000 }),
  }[keys.kind ?? "push"]();
  await client.startup();
  clients.set(id, client);
  if (keys.kind === "simple") receiveUntilClosed(id, keys, client);
}

async function close(_, keys) {
  const client = clients.get(keys.client);
  clients.delete(keys.client);
  await client.shutdown();
}

const COMMANDS = { producer, send, recall, consumer, close };

async function answer(id, command, ...pairs) {
  const keys = Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/s, 2)));
  try {
    say(id, "ok", await COMMANDS[command](id, keys));
  } catch (error) {
    const causes = [];
    for (let cause = error; cause; cause = cause.cause) causes.push(cause);
    say(id, "failed", { why: causes.join(" ").replace(/\s+/g, " ") });
  }
}

for await (const line of createInterface({ input: process.stdin })) answer(...line.split("\t"));
process.exit(0);
