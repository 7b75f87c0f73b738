//! Send-backs, and the retry and dead-letter topics that they fill.

use millrace_client::AclOperation::{Read, Write};
use millrace_client::ResourceType::{Group, Topic};
use millrace_client::{Acl, Record, TopicOptions, UserOptions, blocking};

use super::client::{Command, Delivered, Remoting, field, messages, position_of, send};
use super::pulls::{NONE_YET, admin, changed, lock, long_pull, of_queue, outcome, patiently, pull};
use super::signing::{Keys, secret_of};
use crate::security::{self, assert_refused, connect, listing, token_of, with_users};
use crate::support::{Broker, Cluster, Setup, assert_mentions, noise};

pub const RETRIES: &str = "%RETRY%g";
pub const DEAD_LETTERS: &str = "%DLQ%g";

pub fn send_back(position: u64, level: i32) -> Command {
    (Command::request(36)
        .with("group", "g")
        .with("offset", position))
    .with("delayLevel", level)
    .with("maxReconsumeTimes", 2)
}

/// As a consumer sends it after `times` failures, of at most 2 retries.
pub fn own_copy(source: &str, times: i32) -> Command {
    let copy = send(
        RETRIES,
        0,
        b"copy",
        &[("RETRY_TOPIC", source), ("DELAY", "1")],
    );
    copy.with("j", times).with("l", 2)
}

#[track_caller]
fn next(client: &mut Remoting, topic: &str, offset: i64) -> Delivered {
    messages(&client.ok(long_pull(topic, 0, offset))).remove(0)
}

#[test]
fn a_send_back_from_go_is_answered_only_if_its_copy_is_stored() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    let position = position_of(&client.ok(send("t", 0, b"a", &[])));
    let from_go = |position| Command {
        language: "GO",
        ..send_back(position, -1)
    };
    client.start(from_go(position + 1));
    let stored = client.start(from_go(position));
    // The broker answers all that it has read before it closes.
    client.stream.shutdown(std::net::Shutdown::Write).unwrap();
    let replies = std::iter::from_fn(|| client.read()).map(|it| (it.opaque, it.code));
    assert_eq!(Vec::from_iter(replies), [(stored, 0)]);
}

#[test]
fn a_message_is_retried_through_a_kill_and_then_is_a_dead_letter() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    let route = client.json(Command::request(105).with("topic", RETRIES));
    assert_eq!(route["queueDatas"][0]["readQueueNums"], 1);
    assert_eq!(
        field::<u64>(&client.ok(of_queue(14, RETRIES, 0)), "offset"),
        0
    );
    client.ok(of_queue(15, RETRIES, 0).with("commitOffset", 0));
    assert_eq!(
        outcome(&client.call(pull(RETRIES, 0, 0))),
        (NONE_YET, vec![], 0)
    );
    assert_eq!(outcome(&client.call(pull(RETRIES, 0, 3))), (21, vec![], 0));
    assert!(admin(&broker).list_topics().unwrap().is_empty());

    // As large as a message can be, though its copy is larger.
    let (body, padding) = (noise(1, 4 << 20), "p".repeat(31_900));
    let properties = [
        ("TAGS", "A"),
        ("RETRY_TOPIC", "forged"),
        ("padding", &padding),
    ];
    let sent = client.ok(send("t", 1, &body, &properties));
    let waiting = client.start(long_pull(RETRIES, 0, 0));
    client.ok(send_back(position_of(&sent), 1));
    let first = messages(&client.reply_to(waiting)).remove(0);
    client.ok(send_back(first.position, 1));

    let broker = broker.kill().start();
    let mut client = Remoting::to(&broker);
    let second = next(&mut client, RETRIES, 1);
    client.ok(send_back(second.position, 0));
    let dead = next(&mut client, DEAD_LETTERS, 0);
    for (copy, times) in [(&first, 1), (&second, 2), (&dead, 3)] {
        let property = |name: &str| copy.properties[name].clone();
        assert_eq!((copy.reconsume_times, copy.born_ms), (times, 1234));
        assert_eq!(["RETRY_TOPIC", "TAGS"].map(property), ["t", "A"]);
        assert_eq!(
            property("ORIGIN_MESSAGE_ID"),
            field::<String>(&sent, "msgId")
        );
        assert_eq!(
            property("UNIQ_KEY"),
            field::<String>(&sent, "transactionId")
        );
        assert!(copy.body == body && property("padding") == padding);
    }
    assert_eq!(client.call(pull(RETRIES, 0, 2)).code, NONE_YET);
    client.ok(send_back(position_of(&sent), -1));
    assert_eq!(next(&mut client, DEAD_LETTERS, 1).reconsume_times, 1);
    for made_up in [position_of(&sent) + 1, 0, u64::MAX >> 1] {
        assert_ne!(client.call(send_back(made_up, -1)).code, 0);
    }
    assert_eq!(client.call(pull(DEAD_LETTERS, 0, 2)).code, NONE_YET);
}

#[test]
fn a_send_to_a_retry_topic_is_a_dead_letter_past_its_limit_or_under_a_lock() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    client.ok(send("t", 0, b"first", &[]));
    client.ok(own_copy("t", 2));
    assert_eq!(next(&mut client, RETRIES, 0).reconsume_times, 2);
    client.ok(own_copy("t", 3));
    client.ok(lock(41, "a", "t", &[2]));
    client.ok(own_copy("t", 1));
    let dead = messages(&client.ok(pull(DEAD_LETTERS, 0, 0)));
    assert_eq!(
        Vec::from_iter(dead.iter().map(|it| it.reconsume_times)),
        [3, 1]
    );
    assert_eq!(
        broker.cli(&["consume", ".DLQ.g"], b"").success(),
        "copy\ncopy\n"
    );

    assert_mentions(
        &client.call(send(RETRIES, 0, b"", &[])).remark,
        &["RETRY_TOPIC"],
    );
    assert_eq!(client.call(own_copy("absent", 1)).code, 17);
    assert_eq!(
        client.call(changed(own_copy("t", 1), &[("m", &true)])).code,
        13
    );
}

#[test]
fn a_queue_group_shares_its_dead_letter_topic_but_does_not_redrive_another_topics_letters() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    let cli = |line: &str| broker.cli(&Vec::from_iter(line.split(' ')), b"");
    // Operators make it ahead of time, for consumers that will not start without it.
    (admin(&broker).create_topic(".DLQ.g", TopicOptions::new().partitions(1))).unwrap();
    let sent = client.ok(send("t", 3, b"job", &[]));
    client.ok(send_back(position_of(&sent), -1));
    cli("group configure g --topic t --attempts 1 --dead-letter-topic .DLQ.g").success();
    cli("pop t --group g --invisible 10ms").success();
    assert_eq!(
        cli("consume .DLQ.g --follow --count 2").success(),
        "job\njob\n"
    );
    cli("group redrive g").success();

    let other = client.ok(send("u", 0, b"other", &[]));
    client.ok(send_back(position_of(&other), -1));
    assert_mentions(cli("group redrive g").failure(), &["other topics"]);
}

#[test]
fn any_node_takes_a_send_back_and_its_retry_outlives_that_node() {
    let mut cluster = Cluster::start_with_rocketmq(3);
    cluster.create("t", 3, "");
    cluster.wait_balanced();
    let mut client = Remoting::to(cluster.node(1));
    for queue in 0..3 {
        let sent = client.ok(send("t", queue, queue.to_string().as_bytes(), &[]));
        client.ok(send_back(position_of(&sent), 1));
    }
    cluster.kill(1);
    let mut client = Remoting::to(cluster.node(2));
    for offset in 0..3 {
        let retried = outcome(&patiently(&mut client, long_pull(RETRIES, 0, offset))).1;
        assert_eq!(retried[0], offset.to_string());
    }
}

const NO_PERMISSION: i32 = 16;
const CLOSED: &str = "NOT_AUTHORIZED_FOR_TOPIC";

/// A user's connections in two protocols.
struct User {
    remoting: Remoting,
    keys: Keys,
    wire: blocking::Client,
}

impl User {
    /// One who may read these groups and topics, and nothing else.
    fn add(broker: &Broker, name: &str, groups: &[&str], topics: &[&str]) -> Self {
        let root = connect(broker, "root");
        (root.add_user(name, &token_of(name), &UserOptions::default())).unwrap();
        let groups = groups
            .iter()
            .map(|group| Acl::allow(name, Read, Group, group));
        let topics = topics
            .iter()
            .map(|topic| Acl::allow(name, Read, Topic, topic));
        root.add_acls(&Vec::from_iter(groups.chain(topics)))
            .unwrap();
        Self::named(broker, name)
    }

    fn named(broker: &Broker, name: &str) -> Self {
        (connect(broker, "root").set_signing_secret(name, &secret_of(name))).unwrap();
        Self {
            remoting: Remoting::to(broker),
            keys: Keys::of(name),
            wire: connect(broker, name),
        }
    }

    fn call(&mut self, request: Command) -> Command {
        self.remoting.call(self.keys.sign(request))
    }

    #[track_caller]
    fn ok(&mut self, request: Command) -> Command {
        self.remoting.ok(self.keys.sign(request))
    }
}

/// The positions of one message in each of `t` and `secret`.
fn start_with_users() -> (Broker, User, [u64; 2]) {
    let setup = Setup::new().set("broker.max_dead_letter_topics_per_user", 2);
    let broker = with_users(setup.with_rocketmq(), &[("root", "*")]).start();
    let options = UserOptions::permitting(["*"]);
    (connect(&broker, "root").add_user("boss", &token_of("boss"), &options)).unwrap();
    let mut root = User::named(&broker, "boss");
    let positions = ["t", "secret"].map(|topic| position_of(&root.ok(send(topic, 0, b"m", &[]))));
    (broker, root, positions)
}

#[test]
fn read_on_a_group_and_its_topic_is_enough_to_retry_and_opens_nothing_else() {
    let (broker, root, [open, secret]) = start_with_users();
    let mut ann = User::add(&broker, "ann", &["g", "g2"], &["t"]);
    ann.ok(Command::request(105).with("topic", RETRIES));
    assert_eq!(ann.call(pull(RETRIES, 0, 0)).code, NONE_YET);
    ann.ok(send_back(open, 1));
    ann.ok(own_copy("t", 1));
    let retried = messages(&ann.ok(long_pull(RETRIES, 0, 0))).remove(0);
    ann.ok(of_queue(15, RETRIES, 0).with("commitOffset", 1));
    ann.ok(lock(41, "a", RETRIES, &[0]));
    ann.ok(send_back(retried.position, -1));
    assert_eq!(ann.call(pull(DEAD_LETTERS, 0, 0)).code, NO_PERMISSION);
    let third = ann.call(changed(send_back(open, 1), &[("group", &"g2")]));
    assert_mentions(&third.remark, &["broker.max_dead_letter_topics_per_user"]);

    let guessed = ann.call(send_back(secret, 1));
    assert!(guessed.code == NO_PERMISSION && !guessed.remark.contains("secret"));
    for request in [
        own_copy("secret", 1),
        pull("secret", 0, 0),
        lock(41, "a", "secret", &[0]),
    ] {
        assert_eq!(ann.call(request).code, NO_PERMISSION);
    }

    // Eve may read and write every topic, but the group is not hers.
    let mut eve = User::add(&broker, "eve", &["e"], &["*"]);
    (root.wire.add_acls(&[Acl::allow("eve", Write, Topic, "*")])).unwrap();
    let commit = of_queue(15, "t", 0).with("commitOffset", 1);
    let reset = (Command::request(222).with("topic", "t").with("group", "g")).with("timestamp", 0);
    let lock = lock(41, "e", "t", &[0]);
    for request in [
        send_back(open, 1),
        own_copy("t", 1),
        pull("t", 0, 0),
        commit,
        reset,
        lock,
    ] {
        assert_eq!(eve.call(request).code, NO_PERMISSION);
    }
    assert_refused(
        security::send(&eve.wire, ".RETRY.g", Record::new("forged")),
        CLOSED,
    );
    let other = User::add(&broker, "other", &["o"], &["t"]);
    assert_refused(other.wire.browse(".RETRY.g", 0, 0, 9), CLOSED);
}

#[test]
fn a_copy_is_closed_to_all_whom_its_source_is_closed_to_even_once_that_is_deleted() {
    let (broker, mut root, [open, secret]) = start_with_users();
    let mut ann = User::add(&broker, "ann", &["g"], &["t", ".DLQ.g"]);
    let watcher = User::add(
        &broker,
        "watcher",
        &[],
        &["t", "secret", "listed", ".DLQ.g"],
    );
    ann.ok(send_back(open, -1));
    ann.ok(send_back(open, 1));
    ann.ok(long_pull(RETRIES, 0, 0));
    let waiting = ann.remoting.start(ann.keys.sign(long_pull(RETRIES, 0, 1)));

    root.ok(send_back(secret, 1));
    assert_eq!(ann.remoting.reply_to(waiting).code, NO_PERMISSION);
    assert_refused(ann.wire.browse(".RETRY.g", 0, 0, 9), CLOSED);
    let copy = messages(&root.ok(long_pull(RETRIES, 0, 1))).remove(0);
    assert_eq!(ann.call(send_back(copy.position, -1)).code, NO_PERMISSION);
    ann.ok(pull(DEAD_LETTERS, 0, 0));
    root.ok(send_back(copy.position, -1));
    assert_eq!(ann.call(pull(DEAD_LETTERS, 0, 0)).code, NO_PERMISSION);
    assert_eq!(
        watcher
            .wire
            .browse(".DLQ.g", 0, 0, 9)
            .unwrap()
            .records
            .len(),
        2
    );

    (root.wire.create_topic("listed", listing("boss", "boss"))).unwrap();
    let listed = position_of(&root.ok(send("listed", 0, b"m", &[])));
    root.ok(send_back(listed, -1));
    assert_refused(watcher.wire.browse(".DLQ.g", 0, 0, 9), CLOSED);
    root.wire.delete_topic("listed").unwrap();
    let broker = broker.kill().start();
    assert_refused(
        connect(&broker, "watcher").browse(".DLQ.g", 0, 0, 9),
        CLOSED,
    );
    let kept = connect(&broker, "boss").browse(".DLQ.g", 0, 0, 9).unwrap();
    assert_eq!(kept.records.len(), 3);
}
