//! Request and reply.

use super::client::{Command, Remoting, field, joined, send};
use crate::support::{Cluster, Setup, assert_mentions, eventually, noise};

pub const REPLY_TOPIC: &str = "DefaultCluster_REPLY_TOPIC";

fn properties<'a>(client: &'a str, id: &'a str) -> [(&'a str, &'a str); 3] {
    [
        ("REPLY_TO_CLIENT", client),
        ("CORRELATION_ID", id),
        ("TTL", "60000"),
    ]
}

pub fn request(client: &str, id: &str) -> Command {
    send("questions", 0, b"?", &properties(client, id))
}

pub fn reply(client: &str, id: &str, body: &[u8]) -> Command {
    Command {
        code: 325,
        ..send(REPLY_TOPIC, 0, body, &properties(client, id))
    }
}

#[test]
fn a_reply_reaches_only_the_connection_that_sent_its_request() {
    let broker = Setup::new().with_rocketmq().start();
    let mut replier = Remoting::to(&broker);
    let route = replier.json(Command::request(105).with("topic", REPLY_TOPIC));
    assert_eq!(route["queueDatas"][0]["writeQueueNums"], 1);
    // They all claim one id, as the clients of equal containers may.
    let ids = ["0", "1", "2", "3"];
    let mut askers = ids.map(|id| {
        let mut asker = Remoting::to(&broker);
        asker.ok(request("same", id));
        asker
    });
    for (id, asker) in ids.into_iter().zip(&mut askers) {
        let sent = replier.ok(reply("same", id, id.as_bytes()));
        assert_eq!(field::<u64>(&sent, "queueOffset"), 0);
        let pushed = asker.pushed(326);
        assert_eq!(pushed.body, id.as_bytes());
        assert_eq!(field::<i64>(&pushed, "bornTimestamp"), 1234);
        let from = replier.stream.local_addr().unwrap();
        assert_eq!(field::<String>(&pushed, "bornHost"), from.to_string());
        let given = joined(&properties("same", id));
        assert!(field::<String>(&pushed, "properties").starts_with(&given));
        // Go answers even a oneway request.
        asker.start(Command::success());
    }

    // A second reply is dropped, and Go's long names work too.
    replier.ok(reply("same", "0", b"again"));
    askers[0].ok(request("same", "next"));
    let long = Command::request(324).with("properties", joined(&properties("same", "next")));
    replier.ok(long.with("sysFlag", 1).with_body("packed"));
    let pushed = askers[0].pushed(326);
    assert_eq!(pushed.body, "packed");
    assert_eq!(field::<i32>(&pushed, "sysFlag"), 1);

    let refused = replier.call(reply("stranger", "0", b""));
    assert_eq!(refused.code, 1);
    assert_mentions(&refused.remark, &["not connected"]);
    assert_eq!(replier.call(Command::request(325)).code, 13);
    let listed = replier.json(Command::request(206));
    assert_eq!(listed["topicList"], serde_json::json!(["questions"]));
}

#[test]
fn the_timeout_of_a_request_from_go_is_in_seconds() {
    let broker = Setup::new().with_rocketmq().start();
    let (mut asker, mut replier) = (Remoting::to(&broker), Remoting::to(&broker));
    let [client, id, _] = properties("asker", "0");
    let mut request = send("questions", 0, b"?", &[client, id, ("TTL", "200")]);
    request.language = "GO";
    asker.ok(request);
    // Requests that have run out are removed every 2 s.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    replier.ok(reply("asker", "0", b"late"));
    assert_eq!(asker.pushed(326).body, "late");
}

#[test]
fn a_request_that_is_passed_on_stays_its_senders_until_that_disconnects() {
    let broker = Setup::new().with_rocketmq().start();
    let [mut asker, mut service] = [(); 2].map(|()| Remoting::to(&broker));
    asker.ok(request("asker", "1"));
    service.ok(request("asker", "1"));
    service.ok(reply("asker", "1", b"one"));
    assert_eq!(asker.pushed(326).body, "one");

    asker.ok(request("asker", "2"));
    drop(asker);
    eventually("the client to be missed", || {
        service.call(reply("asker", "none", b"")).code == 1
    });
    let mut asker = Remoting::to(&broker);
    asker.ok(request("asker", "2"));
    service.ok(reply("asker", "2", b"two"));
    assert_eq!(asker.pushed(326).body, "two");
}

#[test]
fn a_reply_crosses_nodes_and_goes_to_the_first_who_asked() {
    let cluster = Cluster::start_with_rocketmq(3);
    let [mut asker, mut replier] = [1, 2].map(|node| Remoting::to(cluster.node(node)));
    asker.ok(request("asker", "first"));
    eventually("the nodes to know each other's listeners", || {
        replier.call(reply("asker", "none", b"")).code == 0
    });
    // Far longer than the nodes take to compare the ages.
    std::thread::sleep(std::time::Duration::from_millis(500));
    replier.ok(request("asker", "first"));
    let body = noise(1, 3 << 20);
    replier.ok(reply("asker", "first", &body));
    assert!(asker.pushed(326).body == body);
}
