//! RocketMQ's own command line. It reports a failure only in what it prints.

use super::server::ACCESS_KEY;
use super::stage::Stage;
use crate::support::{assert_mentions, eventually, wait_for};

impl Stage<'_> {
    /// The lines that it prints, with single spaces.
    #[track_caller]
    fn try_mqadmin(&self, arguments: &str) -> Vec<String> {
        let (address, login) = (self.server.name_server, self.server.login(ACCESS_KEY));
        let keys = format!("address={address}, {login}, arguments={arguments}");
        // It waits only 5 s for each answer, which a busy machine may miss.
        let answer = wait_for(arguments, || {
            let (_, answer) = self.driver.run("mqadmin", &keys).unwrap();
            println!(
                "mqadmin {arguments}\n{}",
                answer["output"].replace("\\n", "\n")
            );
            (!answer["output"].contains("TimeoutException")).then_some(answer)
        });
        let squeezed = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        Vec::from_iter(answer["output"].split("\\n").map(squeezed))
    }

    #[track_caller]
    fn mqadmin(&self, arguments: &str) -> String {
        let output = self.try_mqadmin(arguments).join("\n");
        assert!(!output.contains("Exception"), "{arguments}:\n{output}");
        // Its place for the bodies that it finds is fixed.
        for line in output.lines() {
            if let Some(file) = line.strip_prefix("Message Body Path: ") {
                std::fs::remove_file(file).unwrap();
            }
        }
        output
    }

    /// The names of the cluster and of its broker.
    fn names(&self) -> (String, String) {
        let output = self.mqadmin("clusterList");
        let mut table = output.lines().skip_while(|it| !it.starts_with("#Cluster"));
        let row = Vec::from_iter(table.nth(1).expect(&output).split(' '));
        assert_eq!(row[2], "0", "a master:\n{output}");
        (row[0].to_owned(), row[1].to_owned())
    }
}

pub fn admin_topics(stage: Stage) {
    let ((cluster, broker), topic) = (stage.names(), stage.topic);
    let is_listed = || stage.mqadmin("topicList").lines().any(|it| it == topic);
    for queues in [1, 2] {
        let update = format!("updateTopic -c {cluster} -t {topic} -r {queues} -w {queues}");
        assert_mentions(&stage.mqadmin(&update), &["success"]);
        eventually("the new route", || {
            let route = stage.try_mqadmin(&format!("topicRoute -t {topic}"));
            route
                .concat()
                .contains(&format!("\"readQueueNums\":{queues}"))
        });
    }
    assert!(is_listed());

    let producer = stage.producer("");
    let other = producer.send("body=other, order=a, keys=order-2");
    let sent = producer.send("body=found, order=a, keys=order-1 customer-7, tag=paid");
    let (id, queue) = (&sent["id"], &sent["queue"]);
    let empty = if queue == "0" { 1 } else { 0 };
    let rows = [
        format!("{broker} {queue} 0 2 2"),
        format!("{broker} {empty} 0 0"),
    ];
    eventually("the topic's status", || {
        let status = stage.mqadmin(&format!("topicStatus -t {topic}"));
        rows.iter().all(|it| status.contains(it))
    });
    // RocketMQ indexes a message some time after it has stored it.
    for key in ["order-1", "customer-7"] {
        eventually("the key to be found", || {
            let found = stage.try_mqadmin(&format!("queryMsgByKey -t {topic} -k {key}"));
            assert!(!found.concat().contains(&other["id"]), "{found:?}");
            found
                .iter()
                .any(|it| it.starts_with(&format!("{id} {queue} 1 ")))
        });
    }
    for query in [
        format!("queryMsgById -t {topic} -i {}", &sent["offset_id"]),
        format!("queryMsgByUniqueKey -t {topic} -i {id}"),
    ] {
        let parts = [
            "Tags: [paid]",
            "Keys: [order-1 customer-7]",
            "Queue Offset: 1",
            id,
        ];
        assert_mentions(&stage.mqadmin(&query), &parts);
    }

    producer.close();
    let deleted = stage.mqadmin(&format!("deleteTopic -c {cluster} -t {topic}"));
    assert_mentions(&deleted, &["success"]);
    eventually("the topic to go", || !is_listed());
}

pub fn admin_groups(stage: Stage) {
    let ((cluster, broker), name) = (stage.names(), stage.topic);
    stage.create(1);
    for change in [
        format!("updateSubGroup -c {cluster} -g {name} -r 3"),
        format!("setConsumeMode -c {cluster} -t {name} -g {name} -m PULL"),
    ] {
        assert_mentions(&stage.mqadmin(&change), &["success"]);
    }
    let (producer, consumer) = (stage.producer(""), stage.consumer("tags=*"));
    consumer.receive_only(producer.send_each(["a", "b", "c"]));
    stage.wait_for_commits(1, 3);
    let members = stage.mqadmin(&format!("consumerConnection -g {name}"));
    let subscription = format!("{name} *");
    let parts = [
        "JAVA V5_5",
        &subscription,
        "CONSUME_PASSIVELY",
        "CLUSTERING",
    ];
    assert_mentions(&members, &parts);

    // A member that runs is moved back.
    let reset = stage.mqadmin(&format!("resetOffsetByTime -g {name} -t {name} -s 1"));
    assert_mentions(&reset, &[&format!("{broker} 0 0")]);
    eventually("the messages to come again", || {
        consumer.messages().len() >= 6
    });
    stage.wait_for_commits(1, 3);
    consumer.close();

    producer.send_each(["d", "e"]);
    eventually("the group's lag", || {
        let progress = stage.mqadmin(&format!("consumerProgress -g {name}"));
        progress.contains(&format!("{name} {broker} 0 5 3 2"))
    });
    let deleted = stage.mqadmin(&format!("deleteSubGroup -c {cluster} -g {name} -r true"));
    assert_mentions(&deleted, &["success"]);
    assert_eq!(stage.server.committed(name, 1, name), 0);
}
