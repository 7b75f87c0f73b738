//! Each rule of the broker, through every way in, as each kind of caller.
//!
//! A way in is a [`Protocol`] on a [`Deployment`]. One deployment serves all of [`RULES`], and each
//! case names its own topics and groups. `coverage` fails when the broker gains a request type or
//! an adapter that has no row here.

mod callers;
mod case;
mod clients;
mod coverage;
mod dead_letter_topics;
mod deployment;
mod groups;
mod half_messages;
mod hidden_topics;
mod permissions;
mod reads;
mod rocketmq;
mod sessions;
mod starving;
mod teams;
mod transactions;
mod writes;

use std::panic::{AssertUnwindSafe, catch_unwind};

use callers::Caller;
use case::Case;
use deployment::{Deployment, Protocol};
use rocketmq::rules as rocket;

/// How one protocol is held to a rule.
#[derive(Clone, Copy)]
enum Check {
    /// Once for each kind of caller.
    Run(fn(&Case)),
    /// Says what the protocol lacks.
    NoSuchOperation(&'static str),
}

struct Rule {
    says: &'static str,
    wire: Check,
    kafka: Check,
    remoting: Check,
    grpc: Check,
}

impl Rule {
    fn check(&self, protocol: Protocol) -> Check {
        match protocol {
            Protocol::Wire => self.wire,
            Protocol::Kafka => self.kafka,
            Protocol::RocketMq => self.remoting,
            Protocol::RocketMqGrpc => self.grpc,
        }
    }
}

use Check::{NoSuchOperation, Run};

const ONLY_WIRE: Check = NoSuchOperation("the command line and the Rust client speak only Wire v2");
const NO_GRPC_GROUPS: Check =
    NoSuchOperation("gRPC's consumers have no offsets, and nothing describes or deletes a group");
const NO_SEND_BACKS: Check = NoSuchOperation("only RocketMQ has send-backs");

const RULES: &[Rule] = &[
    Rule {
        says: "every request needs its permissions, and obeys the policy of the topic that it names",
        wire: Run(permissions::wire),
        kafka: Run(permissions::kafka),
        remoting: Run(rocket::permissions),
        grpc: Run(rocket::permissions),
    },
    Rule {
        says: "every write is charged to the write quota, unless it is refused",
        wire: Run(writes::quota),
        kafka: Run(writes::quota),
        remoting: Run(writes::quota),
        grpc: Run(writes::quota),
    },
    Rule {
        says: "every read of records is charged to the read quota, unless it is refused",
        wire: Run(reads::wire_quota),
        kafka: Run(reads::kafka_quota),
        remoting: Run(rocket::read_quota),
        grpc: Run(rocket::read_quota),
    },
    Rule {
        says: "no record exceeds the size limit of its topic or of the broker",
        wire: Run(writes::size_limit),
        kafka: Run(writes::size_limit),
        remoting: Run(writes::size_limit),
        grpc: Run(writes::size_limit),
    },
    Rule {
        says: "writing needs only the right to write",
        wire: Run(writes::without_reading),
        kafka: Run(writes::without_reading),
        remoting: Run(writes::without_reading),
        grpc: Run(writes::without_reading),
    },
    Rule {
        says: "Millrace's own clients write with only the right to write",
        wire: Run(clients::without_reading),
        kafka: ONLY_WIRE,
        remoting: ONLY_WIRE,
        grpc: ONLY_WIRE,
    },
    Rule {
        says: "an idempotent topic refuses an anonymous producer",
        wire: Run(writes::idempotence),
        kafka: Run(writes::idempotence),
        remoting: Run(writes::idempotence),
        grpc: Run(writes::idempotence),
    },
    Rule {
        says: "a record without a timestamp gets the broker's",
        wire: Run(writes::timestamps),
        kafka: Run(writes::timestamps),
        remoting: Run(writes::timestamps),
        grpc: Run(writes::timestamps),
    },
    Rule {
        says: "joining and committing need the right to read the group's topics",
        wire: Run(groups::wire_membership),
        kafka: Run(groups::kafka_commits),
        remoting: Run(rocket::commits),
        grpc: NO_GRPC_GROUPS,
    },
    Rule {
        says: "queue groups are listed and deleted with consumer groups",
        wire: Run(groups::wire_queue_groups),
        kafka: Run(groups::kafka_queue_groups),
        remoting: Run(rocket::queue_groups),
        grpc: NO_GRPC_GROUPS,
    },
    Rule {
        says: "offsets of a closed topic are refused by name and left out of lists",
        wire: Run(groups::wire_offsets),
        kafka: Run(groups::kafka_offsets),
        remoting: Run(rocket::offsets),
        grpc: NO_GRPC_GROUPS,
    },
    Rule {
        says: "a group's description leaves out closed topics",
        wire: Run(groups::wire_description),
        kafka: Run(groups::kafka_description),
        remoting: Run(rocket::description),
        grpc: NO_GRPC_GROUPS,
    },
    Rule {
        says: "a transaction shows and takes nothing of a closed topic",
        wire: Run(transactions::wire),
        kafka: Run(transactions::kafka),
        remoting: NoSuchOperation("RocketMQ has half messages instead"),
        grpc: NoSuchOperation("RocketMQ has half messages instead"),
    },
    Rule {
        says: "listings omit closed topics, and without a topic permission closed looks like absent",
        wire: Run(hidden_topics::wire),
        kafka: Run(hidden_topics::kafka),
        remoting: Run(rocket::hidden_topics),
        grpc: Run(rocket::hidden_topics),
    },
    HALF_MESSAGES,
    Rule {
        says: "one user's POPs make a bounded number of dead-letter topics",
        wire: Run(dead_letter_topics::bounded),
        kafka: NoSuchOperation("Kafka has no POP"),
        remoting: Run(rocket::dead_letter_topics),
        grpc: Run(rocket::dead_letter_topics),
    },
    Rule {
        says: "a retry or a dead letter is as closed as the topic that it is from",
        wire: NO_SEND_BACKS,
        kafka: NO_SEND_BACKS,
        remoting: Run(rocket::copies),
        grpc: Run(rocket::copies),
    },
];

const HALF_MESSAGES: Rule = Rule {
    says: "a half message belongs to the user who prepared it",
    wire: Run(half_messages::ownership),
    kafka: NoSuchOperation("Kafka has no half messages"),
    remoting: Run(rocket::half_messages),
    grpc: Run(rocket::half_messages),
};

/// Runs every case, and then names all that failed.
fn conforms(deployment: &Deployment, rules: &[Rule]) {
    let mut failed = Vec::new();
    for (number, rule) in rules.iter().enumerate() {
        for &protocol in deployment.protocols() {
            let check = match rule.check(protocol) {
                Run(check) => check,
                NoSuchOperation(why) => {
                    println!("not over {protocol:?}: {}: {why}", rule.says);
                    continue;
                }
            };
            let began = std::time::Instant::now();
            for caller in Caller::ALL {
                let case = Case::new(deployment, number, protocol, caller);
                if catch_unwind(AssertUnwindSafe(|| check(&case))).is_err() {
                    let what = format!("{protocol:?} as {caller:?}: {}", rule.says);
                    println!("FAILED {what}");
                    failed.push(what);
                }
            }
            println!("{:.1?} over {protocol:?}: {}", began.elapsed(), rule.says);
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn on_the_listeners_of_a_single_node() {
    conforms(&Deployment::single(), RULES);
}

#[test]
fn two_teams_on_a_single_node() {
    teams::are_kept_apart(&Deployment::single());
}

#[test]
fn two_teams_inside_the_brokers_process() {
    teams::are_kept_apart(&Deployment::embedded());
}

#[test]
fn two_teams_in_a_cluster() {
    teams::are_kept_apart(&Deployment::cluster());
}

#[test]
fn inside_the_brokers_process() {
    conforms(&Deployment::embedded(), RULES);
}

#[test]
fn through_a_node_of_a_cluster_that_leads_nothing() {
    conforms(&Deployment::cluster(), RULES);
}

/// Below protocol 3 a half message's owner is looked up first, and from then on its lane checks it.
#[test]
fn in_a_cluster_that_is_held_at_an_older_protocol() {
    let deployment = Deployment::cluster_with(|setup| setup.set("cluster.max_protocol", 2));
    assert_eq!(
        deployment.nodes()[0].metric("millrace_cluster_protocol"),
        2.0
    );
    conforms(&deployment, &[HALF_MESSAGES]);
}
