//! Adding, listing and removing ACLs, and what they allow once they are there.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use millrace_client::AclOperation::{All, Create, Delete, Describe, Read, Write};
use millrace_client::ResourceType::{Group, Topic};
use millrace_client::blocking::Client;
use millrace_client::{
    Acl, AclFilter, PopOptions, QueueOptions, Record, TopicOptions, UserOptions,
};
use millrace_wire::v2::Command;

use super::kafka::session;
use super::{assert_refused, connect, listing, log_in, send, start, token_of, with_users};
use crate::kafka_groups::member::Member;
use crate::support::kafka::{batch, fetch, metadata, new_topic, text};
use crate::support::{Broker, Cluster, Exit, Setup, assert_mentions, eventually, json_lines};

const CLOSED: &str = "NOT_AUTHORIZED_FOR_TOPIC";
const UNPERMITTED: &str = "NOT_AUTHORIZED_FOR_OPERATION";
const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const INVALID_REQUEST: i16 = 42;

/// Adds `ann`, who has no permissions, and the topics `a` and `b`.
pub(super) fn stage(broker: &Broker) -> [Client; 2] {
    let root = connect(broker, "root");
    root.add_user("ann", &token_of("ann"), &UserOptions::default())
        .unwrap();
    for topic in ["a", "b"] {
        root.create_topic(topic, TopicOptions::new().partitions(1))
            .unwrap();
    }
    [root, connect(broker, "ann")]
}

fn cli(broker: &Broker, line: &str) -> Exit {
    let token = broker.setup().dir().join("root.token");
    let login = ["--login", "root", "--token-file", token.to_str().unwrap()];
    broker.cli(&Vec::from_iter(line.split(' ').chain(login)), b"")
}

#[test]
fn a_grant_opens_one_name_before_its_topic_exists_and_after_it_is_made_again() {
    let broker = start();
    let [root, ann] = stage(&broker);
    assert_refused(ann.browse("a", 0, 0, 1), UNPERMITTED);
    root.add_acls(&[Acl::allow("ann", Read, Topic, "new")])
        .unwrap();
    assert_refused(ann.browse("new", 0, 0, 1), "topic_not_found");
    for _ in 0..2 {
        root.create_topic("new", TopicOptions::new()).unwrap();
        ann.browse("new", 0, 0, 1).unwrap();
        send(&root, "new", Record::new("its writers still write")).unwrap();
        assert_refused(ann.browse("a", 0, 0, 1), CLOSED);
        assert_eq!(ann.list_topics().unwrap(), ["new"]);
        root.delete_topic("new").unwrap();
    }
}

#[test]
fn a_denial_wins_over_a_permission_and_hosts_and_policies_narrow_a_grant() {
    let broker = start();
    let [root, ann] = stage(&broker);
    let from = |host: &str| Acl::allow("*", Read, Topic, "*").from_host(host.parse().unwrap());
    root.add_acls(&[from("10.0.0.0/8")]).unwrap();
    assert_refused(ann.browse("a", 0, 0, 1), UNPERMITTED);
    root.add_acls(&[from("127.0.0.0/8")]).unwrap();
    ann.browse("a", 0, 0, 1).unwrap();
    root.alter_topic("a", listing("root", "root")).unwrap();
    assert_refused(ann.browse("a", 0, 0, 1), CLOSED);

    root.add_acls(&[Acl::deny("root", Write, Topic, "b").prefixed()])
        .unwrap();
    assert_refused(send(&root, "b", Record::new("m")), CLOSED);
    send(&root, "a", Record::new("m")).unwrap();
}

#[test]
fn topics_are_created_altered_and_deleted_by_prefix_each_with_its_own_right() {
    let broker = start();
    let [root, ann] = stage(&broker);
    let grant =
        |operation| root.add_acls(&[Acl::allow("ann", operation, Topic, "ann.").prefixed()]);
    let (mut wire, mut kafka) = (log_in(broker.client(), "ann"), session(&broker, "ann"));
    let mut asks_for = |name| {
        let request = metadata(&[name]).with_allow_auto_topic_creation(true);
        kafka.call(9, &request).topics[0].error_code
    };
    grant(Describe).unwrap();
    assert_eq!(asks_for("ann.auto"), 3);
    grant(Create).unwrap();
    assert_eq!(
        ["ann.auto", "other"].map(asks_for),
        [0, TOPIC_AUTHORIZATION_FAILED]
    );

    // CREATE also alters, which this user may not.
    for _ in 0..2 {
        wire.ok(Command::CREATE.0, "topic=ann.t partitions=1");
    }
    for line in [
        "topic=ann.t partitions=2",
        "topic=ann.t retention=1s",
        "topic=a",
    ] {
        assert_eq!(wire.error(Command::CREATE.0, line).code, CLOSED, "{line}");
    }
    let created = kafka.try_create(new_topic("ann.k", 1, &[]));
    assert_eq!(
        (created.error_code, created.topic_config_error_code),
        (0, TOPIC_AUTHORIZATION_FAILED)
    );
    assert!(ann.describe_topic("ann.t").unwrap().settings.is_empty());
    assert_refused(ann.delete_topic("ann.t"), CLOSED);
    grant(Delete).unwrap();
    ann.truncate_topic("ann.t").unwrap();
    ann.delete_topic("ann.t").unwrap();
    assert_refused(ann.backup().and_then(|mut it| it.next_bytes()), UNPERMITTED);
}

#[test]
fn a_list_that_would_be_ignored_is_refused() {
    let broker = start();
    let [root, _] = stage(&broker);
    for (options, cause) in [
        (
            TopicOptions::new().set("read_acl", "root"),
            "auth_policy=acl",
        ),
        (listing("root", "team*"), "whole names"),
    ] {
        let refusal = root.alter_topic("a", options).unwrap_err();
        assert_mentions(&refusal.to_string(), &[cause]);
    }
    assert_eq!(root.describe_topic("a").unwrap().revision, 1);
}

fn creation(resource: i8, name: &str, pattern: i8) -> AclCreation {
    AclCreation::default()
        .with_resource_type(resource)
        .with_resource_name(text(name))
        .with_resource_pattern_type(pattern)
        .with_principal(text("User:ann"))
        .with_host(text("*"))
        .with_operation(3)
        .with_permission_type(3)
}

#[test]
fn kafkas_requests_make_each_valid_acl_and_filter_as_kafka_does() {
    let (any, matching, literal, prefixed) = (1, 2, 3, 4);
    let broker = start();
    let (_, mut admin) = (stage(&broker), session(&broker, "root"));
    let valid = [
        ("a", literal),
        ("a", prefixed),
        ("ab", literal),
        ("*", literal),
    ];
    let valid = valid.map(|(name, pattern)| creation(2, name, pattern));
    let malformed = [
        creation(2, "secret*", literal),
        creation(2, "", prefixed),
        creation(2, "a", matching),
        creation(4, "secret", literal),
        creation(6, "a", literal),
        valid[0].clone().with_principal(text("Group:secret")),
        valid[0].clone().with_principal(text("User:CN=secret,O=x")),
        valid[0].clone().with_host(text("secret.example.com")),
        valid[0].clone().with_operation(any),
        valid[0].clone().with_permission_type(any),
    ];
    let request = CreateAclsRequest::default().with_creations([&malformed[..], &valid].concat());
    for (at, result) in admin.call(3, &request).results.into_iter().enumerate() {
        let is_malformed = at < malformed.len();
        assert_eq!(
            result.error_code,
            INVALID_REQUEST * i16::from(is_malformed),
            "{at}"
        );
        assert_eq!(result.error_message.is_some(), is_malformed);
    }
    assert!(!broker.logs().contains("secret"));

    for (name, pattern, expected) in [
        (None, any, "* a a+ ab"),
        (None, prefixed, "a+"),
        (Some("a"), any, "a a+"),
        (Some("a"), literal, "a"),
        (Some("ab"), matching, "* a+ ab"),
        (Some("b"), matching, "*"),
    ] {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(any)
            .with_resource_name_filter(name.map(text))
            .with_pattern_type_filter(pattern)
            .with_principal_filter(Some(text("User:ann")))
            .with_host_filter(None)
            .with_operation(any)
            .with_permission_type(any);
        let found = admin.call(3, &request).resources.into_iter().map(|it| {
            it.resource_name.to_string() + if it.pattern_type == prefixed { "+" } else { "" }
        });
        assert_eq!(Vec::from_iter(found).join(" "), expected);
    }
}

#[test]
fn deleting_an_acl_or_the_permission_behind_it_ends_waiting_reads() {
    let broker = start();
    let ([root, ann], mut admin) = (stage(&broker), session(&broker, "root"));
    root.alter_user("ann", &UserOptions::permitting(["topic.read"]))
        .unwrap();
    let of_group = [Acl::allow("ann", Read, Group, "g")];
    root.add_acls(&of_group).unwrap();
    let mut stream = log_in(broker.client(), "ann");
    stream.open_stream("topic=a partition=0 group=g");
    let mut worker = log_in(broker.client(), "ann");
    worker.ok(Command::FIND_COORDINATOR.0, "group=g");
    worker.send(Command::POP.0, "topic=a group=g wait_ms=300000");
    assert_eq!(root.remove_acls(&of_group).unwrap(), 1);
    assert_eq!(worker.receive().outcome().unwrap_err().code, UNPERMITTED);
    stream.stream_end();

    let mut reader = session(&broker, "ann");
    admin.produce("a", 0, &batch(&["m"]));
    assert_eq!(reader.fetch("a", 0, 0).error_code, 0);
    let poll = fetch("a", &[(0, 1)]).with_min_bytes(1);
    let waiting = reader.send(11, &poll.with_max_wait_ms(300_000));
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(2)
        .with_resource_name_filter(Some(text("*")))
        .with_principal_filter(Some(text("User:ann")))
        .with_host_filter(None)
        .with_operation(3)
        .with_permission_type(1);
    let deleted = admin.call(2, &DeleteAclsRequest::default().with_filters(vec![filter]));
    assert_eq!(deleted.filter_results[0].matching_acls.len(), 1);
    let ended = reader.receive(waiting).responses.remove(0);
    assert_eq!(ended.partitions[0].error_code, TOPIC_AUTHORIZATION_FAILED);
    assert_refused(ann.browse("a", 0, 0, 1), UNPERMITTED);
    assert!(root.list_users().unwrap()[0].permissions.is_empty());
}

#[test]
fn the_command_adds_lists_and_removes_and_refuses_what_could_not_apply() {
    let broker = start();
    let [_, ann] = stage(&broker);
    let list =
        |flags: &str| json_lines(&cli(&broker, &format!("acl list --json {flags}")).success());
    cli(
        &broker,
        "acl add --user ann --topic a --prefix --allow read,Write --deny delete",
    )
    .success();
    cli(
        &broker,
        "acl add --user ann --group g --allow all --host 10.1.2.3/16",
    )
    .success();
    send(&ann, "a", Record::new("m")).unwrap();
    assert_eq!(list("--user ann").len(), 4);
    assert_eq!(list("--user ann --topic abc --allow read").len(), 1);
    assert_eq!(list("--group g --user ann")[0]["host"], "10.1.0.0/16");
    assert_mentions(
        &cli(&broker, "acl list --cluster").success(),
        &["RESOURCE", "kafka-cluster", "root"],
    );
    for (flags, cause) in [
        ("add --user ann --topic a* --allow read", "--prefix"),
        (
            "add --user ann --group g --allow write",
            "no operation write",
        ),
        ("add --user ann --topic a --allow reed", "one of all, read"),
        ("add --user a,b --topic a --allow read", "name is 1 to 128"),
        ("add --user ann --topic a/b --allow read", "invalid ACL"),
        (
            "add --user ann --topic a --allow read --host here",
            "IP address",
        ),
        ("add --user ann --topic a", "--allow"),
        ("add --topic a --allow read", "--user"),
        (
            "remove --user ann --topic a --allow read",
            "no ACL is exactly that",
        ),
        ("remove --user root", "configuration file"),
    ] {
        let exit = cli(&broker, &format!("acl {flags}"));
        assert!(!exit.status.success(), "{flags}");
        assert_mentions(&exit.stderr, &[cause]);
    }
    cli(
        &broker,
        "acl remove --user ann --topic a --prefix --allow write",
    )
    .success();
    assert_refused(send(&ann, "a", Record::new("m")), UNPERMITTED);
    assert_eq!(
        cli(&broker, "acl remove --user ann")
            .success()
            .lines()
            .count(),
        3
    );
    assert!(list("--user ann").is_empty());

    let open = Setup::new().start();
    let refused = open.cli(&["acl", "list"], b"");
    assert_mentions(refused.failure(), &["has no users"]);
}

#[test]
fn thousands_of_acls_hold_on_every_node_and_outlive_a_crash_of_all() {
    let mut cluster = Cluster::start_with(3, |_, setup| with_users(setup, &[("root", "*")]));
    let [root, _] = stage(cluster.any());
    let others = (0..2000).map(|it| Acl::allow("ann", Read, Topic, &format!("t{it}")).prefixed());
    let acls =
        Vec::from_iter(others.chain(["a", "b"].map(|it| Acl::allow("ann", Write, Topic, it))));
    root.add_acls(&acls).unwrap();
    root.remove_acls(&acls[2001..]).unwrap();
    for has_crashed in [false, true] {
        if has_crashed {
            (1..=3).for_each(|node| cluster.kill(node));
            (1..=3).for_each(|node| cluster.boot(node));
            cluster.wait_writable();
        }
        for node in 1..=3 {
            let ann = connect(cluster.node(node), "ann");
            send(&ann, "a", Record::new("m")).unwrap();
            assert_refused(send(&ann, "b", Record::new("m")), CLOSED);
            let mut of_ann = AclFilter::default();
            of_ann.user = Some("ann".into());
            let listed = connect(cluster.node(node), "root").list_acls(&of_ann);
            assert_eq!(listed.unwrap().len(), 2001);
        }
    }
}

#[test]
fn whatever_the_acls_say_only_its_own_user_adds_to_a_transaction_or_ends_it() {
    let all = "topic.read,topic.write,group,transaction";
    let broker = with_users(Setup::new(), &[("root", "*"), ("ann", all), ("eve", all)]).start();
    let [mut root, mut ann, mut eve] = ["root", "ann", "eve"].map(|it| log_in(broker.client(), it));
    root.create("t", 1);
    let begin = "transactional_id=x begin=true";
    let begun = ann.ok(Command::INIT_PRODUCER_ID.0, begin);
    let who = &begun.line["OK ".len()..];
    let write = format!("{who} topic=t partition=0 seqNum=1 message=m");
    ann.ok(Command::TXN_PUBLISH.0, &write);
    let offsets = format!("{who} topic=t group=g member=m generation=1 offsets=P0:0");
    for other in [&mut eve, &mut root] {
        for (command, line) in [
            (Command::TXN_PUBLISH, write.replace("seqNum=1", "seqNum=2")),
            (Command::SEND_OFFSETS_TO_TXN, offsets.clone()),
            (Command::END_TXN, format!("{who} result=commit")),
            (Command::END_TXN, format!("{who} result=abort")),
        ] {
            assert_mentions(
                &format!("{:?}", other.error(command.0, &line)),
                &["another user"],
            );
        }
    }
    ann.ok(Command::END_TXN.0, &format!("{who} result=commit"));
    assert_eq!(root.read_text("t", 0), ["m"]);

    // With the right to the id, another user can take it over, and then has it alone.
    let taken = eve.ok(Command::INIT_PRODUCER_ID.0, begin);
    let end = format!("{} result=commit", &taken.line["OK ".len()..]);
    assert_eq!(ann.error(Command::END_TXN.0, &end).code, UNPERMITTED);
    eve.ok(Command::END_TXN.0, &end);
}

#[test]
fn no_denial_is_removed_while_an_allowance_that_was_to_go_with_it_stays() {
    let broker = with_users(Setup::new(), &[("root", "*"), ("fixed", "topic.read")]).start();
    let [root, _] = stage(&broker);
    let others = (0..200).map(|it| Acl::allow("fixed", Write, Topic, &format!("t{it}")));
    let mut acls = Vec::from_iter(others.chain([Acl::deny("fixed", Read, Topic, "a")]));
    root.add_acls(&acls).unwrap();
    acls.push(Acl::allow("fixed", Read, Topic, "*"));
    assert_refused(root.remove_acls(&acls), "user_change_rejected");
    assert_refused(connect(&broker, "fixed").browse("a", 0, 0, 1), CLOSED);
}

#[test]
fn a_kafka_member_that_waits_in_a_rebalance_is_refused_once_its_acl_is_gone() {
    let broker = start();
    let [root, _] = stage(&broker);
    let acl = [Acl::allow("ann", Read, Group, "g")];
    root.add_acls(&acl).unwrap();
    let [mut first, mut second] = ["root", "ann"].map(|user| {
        let mut member = Member::new(&broker, "g").at(3);
        member.kafka = session(&broker, user);
        (
            member.request.session_timeout_ms,
            member.request.rebalance_timeout_ms,
        ) = (300_000, 300_000);
        member
    });
    assert_eq!(first.join_once().error_code, 0);
    let waiting = second.kafka.send(3, &second.request);
    eventually("the second to wait", || {
        root.describe_group("g").unwrap().members.len() == 2
    });
    root.remove_acls(&acl).unwrap();
    assert_eq!(second.kafka.receive(waiting).error_code, 30);
}

#[test]
fn a_stream_that_another_users_transaction_holds_does_not_give_its_id() {
    let broker = start();
    let [root, _] = stage(&broker);
    root.add_acls(&[Acl::allow("ann", Write, Topic, "events")])
        .unwrap();
    let [mut root, mut ann] = ["root", "ann"].map(|user| log_in(broker.client(), user));
    root.create_with("events", 1, "event_sourcing=true");
    let begun = root.ok(Command::INIT_PRODUCER_ID.0, "transactional_id=x begin=true");
    let event = "topic=events key=k version=1 message=m";
    let line = format!("{} seqNum=1 {event}", &begun.line["OK ".len()..]);
    root.ok(Command::TXN_APPEND_STREAM.0, &line);
    for (client, shown) in [(&mut root, "x"), (&mut ann, "*")] {
        let refusal = client.error(Command::APPEND_STREAM.0, event);
        assert_eq!(refusal.fields["transactional_id"], shown);
    }
}

#[test]
fn a_group_on_another_teams_topic_keeps_its_dead_letters_out_of_that_teams_prefix() {
    let broker = start();
    let [root, ann] = stage(&broker);
    let grants = [
        Acl::allow("ann", Read, Topic, "a"),
        Acl::allow("ann", All, Group, "ann.").prefixed(),
    ];
    root.add_acls(&grants).unwrap();
    ann.pop("a", "ann.popped", &PopOptions::default()).unwrap();
    ann.configure_queue("a", "ann.configured", &QueueOptions::default())
        .unwrap();
    root.pop("a", "other", &PopOptions::default()).unwrap();
    assert_eq!(
        root.list_topics().unwrap(),
        [
            "a",
            "a.other.dlq",
            "ann.configured.a.dlq",
            "ann.popped.a.dlq",
            "b"
        ]
    );
}
