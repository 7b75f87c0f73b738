//! What one user's remoting clients can do to another's, and what positions and searches give away.

use millrace_client::{Acl, TopicOptions, UserOptions};
use millrace_model::acl::AclOperation::{self, Read, Write};
use millrace_model::acl::ResourceType::{self, Group, Topic};
use serde_json::json;

use super::client::{Command, Remoting, field, position_of, send};
use super::members::heartbeat;
use super::pop::pop;
use super::pulls::{changed, of_queue, pull};
use super::replies::{REPLY_TOPIC, reply, request};
use super::signatures::with_root;
use super::signing::{Keys, secret_of};
use crate::security::connect;
use crate::support::{Broker, Setup, assert_mentions};

struct User(Keys, Remoting);

impl User {
    fn add(broker: &Broker, name: &str, rights: &[(ResourceType, &str, AclOperation)]) -> Self {
        let root = connect(broker, "root");
        (root.add_user_without_token(name, &UserOptions::default())).unwrap();
        root.set_signing_secret(name, &secret_of(name)).unwrap();
        for &(resource, resource_name, operation) in rights {
            let acl = Acl::allow(name, operation, resource, resource_name);
            root.add_acls(&[acl]).unwrap();
        }
        Self(Keys::of(name), Remoting::to(broker))
    }

    fn call(&mut self, request: Command) -> Command {
        self.1.call(self.0.sign(request))
    }
}

fn start() -> Broker {
    start_with(Setup::new())
}

fn start_with(setup: Setup) -> Broker {
    let broker = with_root(setup).start();
    let root = connect(&broker, "root");
    for topic in ["questions", "other"] {
        root.create_topic(topic, TopicOptions::new()).unwrap();
    }
    broker
}

#[test]
fn a_member_needs_its_group_and_cannot_take_another_users_id() {
    let broker = start();
    let mut one = User::add(&broker, "one", &[(Group, "g", Read)]);
    let mut two = User::add(&broker, "two", &[(Group, "g", Read), (Group, "h", Read)]);
    let of_group = |code, group| Command::request(code).with("consumerGroup", group);
    assert_eq!(one.call(heartbeat("id", "g", "questions", "*")).code, 0);
    for request in [
        heartbeat("id", "h", "t", "*"),
        of_group(38, "h"),
        of_group(203, "h"),
    ] {
        assert_eq!(one.call(request).code, 16);
    }
    let refused = two.call(heartbeat("id", "g", "t", "*"));
    assert_mentions(&refused.remark, &["another user"]);
    assert_eq!(two.call(heartbeat("id", "h", "t", "*")).code, 0);
    assert_eq!(two.call(of_group(35, "g").with("clientID", "id")).code, 0);
    let listed = two.call(of_group(38, "g")).body;
    assert_eq!(listed, json!({"consumerIdList": ["id"]}).to_string());
    let shown = two.call(of_group(203, "g")).body;
    assert_mentions(
        str::from_utf8(&shown).unwrap(),
        &[r#""subscriptionTable":{}"#],
    );
}

#[test]
fn only_a_reader_of_the_request_may_reply_and_no_other_user_gets_the_reply() {
    let broker = start();
    let (reads, replies) = ((Topic, "questions", Read), (Topic, REPLY_TOPIC, Write));
    let mut asker = User::add(&broker, "asker", &[(Topic, "questions", Write)]);
    let mut reader = User::add(&broker, "reader", &[reads, (Topic, "questions", Write)]);
    let mut stranger = User::add(&broker, "stranger", &[replies, (Topic, "other", Read)]);
    let mut replier = User::add(&broker, "replier", &[reads, replies]);
    assert_eq!(asker.call(request("id", "1")).code, 0);
    assert_eq!(reader.call(request("id", "1")).code, 0);
    for user in [&mut reader, &mut stranger] {
        let refused = user.call(reply("id", "1", b"forged"));
        assert_eq!(refused.code, 16);
        assert!(!refused.remark.contains("questions"), "{}", refused.remark);
    }
    assert_eq!(replier.call(reply("id", "1", b"true")).code, 0);
    assert_eq!(asker.1.pushed(326).body, "true");
}

#[test]
fn a_position_or_a_search_opens_no_closed_topic() {
    let broker = start();
    let mut writer = User::add(
        &broker,
        "writer",
        &[(Topic, "questions", Write), (Topic, "other", Read)],
    );
    let mut reader = User::add(&broker, "reader", &[(Topic, "questions", Read)]);
    let sent = writer.call(send("questions", 0, b"secret", &[("KEYS", "k")]));
    let by_position =
        (Command::request(33).with("topic", "other")).with("offset", position_of(&sent));
    let by_key = (Command::request(12).with("topic", "questions")).with("key", "k");
    for request in [by_position, by_key] {
        assert_eq!(writer.call(request.clone()).code, 16);
        assert_eq!(reader.call(request).code, 0);
    }
}

#[test]
fn only_a_member_that_may_read_a_topic_keeps_it_from_being_deleted() {
    let broker = start();
    let rights = [
        (Group, "g", Read),
        (Group, "h", Read),
        (Topic, "other", Read),
    ];
    let mut user = User::add(&broker, "user", &rights);
    assert_eq!(user.call(heartbeat("id", "g", "questions", "*")).code, 0);
    assert_eq!(user.call(heartbeat("id", "h", "other", "*")).code, 0);
    let root = connect(&broker, "root");
    root.delete_topic("questions").unwrap();
    assert!(root.delete_topic("other").is_err());
}

#[test]
fn a_requester_whose_secret_has_gone_gets_no_reply() {
    let broker = start();
    let mut asker = User::add(&broker, "asker", &[(Topic, "questions", Write)]);
    let rights = [(Topic, "questions", Read), (Topic, REPLY_TOPIC, Write)];
    let mut replier = User::add(&broker, "replier", &rights);
    assert_eq!(asker.call(request("id", "1")).code, 0);
    connect(&broker, "root")
        .remove_signing_secret("asker")
        .unwrap();
    let refused = replier.call(reply("id", "1", b"late"));
    assert_mentions(&refused.remark, &["not connected"]);
}

#[test]
fn a_pop_groups_dead_letters_are_never_under_another_teams_prefix() {
    let broker = start();
    let rights = [
        (Group, "g", Read),
        (Topic, "questions", Read),
        (Topic, "other", Read),
    ];
    let mut guest = User::add(&broker, "guest", &rights);
    for topic in ["questions", "other"] {
        assert_eq!(guest.call(pop(topic, &[])).code, 210);
    }
    let mut names = connect(&broker, "root").list_topics().unwrap();
    names.sort();
    assert_eq!(names, [".DLQ.g", "g.other.dlq", "other", "questions"]);
}

#[test]
fn a_user_with_thousands_of_groups_leaves_room_for_the_commits_of_anothers_pulls() {
    let broker = start_with(Setup::new().shards(1));
    let reads = (Topic, "other", Read);
    let mut greedy = User::add(&broker, "greedy", &[(Group, "*", Read), reads]);
    let mut modest = User::add(&broker, "modest", &[(Group, "g", Read), reads]);
    for hundreds in 0..42 {
        let start = |group| {
            let pull = changed(pull("other", 0, 0), &[("consumerGroup", &group)]);
            greedy.1.start(greedy.0.sign(pull))
        };
        for opaque in Vec::from_iter((100 * hundreds..).take(100).map(start)) {
            assert_eq!(greedy.1.reply_to(opaque).code, 19);
        }
    }
    let commits = changed(pull("other", 0, 0), &[("sysFlag", &5)]).with("commitOffset", 7);
    assert_eq!(modest.call(commits).code, 19);
    let committed = modest.call(of_queue(14, "other", 0));
    assert_eq!(field::<u64>(&committed, "offset"), 7);
}
