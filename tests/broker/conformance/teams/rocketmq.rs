//! Blue's tries over RocketMQ's protocols.

use millrace_client::{Acl, AclOperation, ResourceType};

use super::super::callers::ROOT;
use super::super::deployment::{Deployment, Protocol};
use super::super::rocketmq::rows::{
    self, HELD, Handles, OFFSET_BITS, end_half, pull, request, rows, send_back, view,
};
use super::super::rocketmq::session::Session;
use super::{BLUE, MARK, OWN, RED, SHARED, Team, assert_tells_nothing, intrusions};
use crate::rocketmq::client::messages;
use crate::rocketmq::signing::secret_of;

/// More than the deployment has made.
const PARTITIONS: u64 = 32;

/// With Millrace's spelling of topics.
fn said(text: &str) -> String {
    text.replace('%', ".")
}

pub fn intrude(deployment: &Deployment, protocol: Protocol, red: &Team) {
    let root = deployment.client(Some(ROOT)).unwrap();
    for team in [RED, BLUE] {
        root.set_signing_secret(team, &secret_of(team)).unwrap();
    }
    let open = |protocol, user| Session::open(deployment.nodes()[0], protocol, Some(user));
    let position_in = |topic| {
        let pulled = open(Protocol::RocketMq, ROOT).ok(pull(11, topic, "root"));
        messages(&pulled.reply)[0].position
    };
    let mut blue = open(protocol, BLUE);
    let handles = Handles {
        position: position_in(OWN.topic),
        ..Handles::default()
    };

    for (name, names, absent) in intrusions() {
        let [own, theirs, absent] = [OWN, names, absent].map(|it| rows(protocol, it, &handles));
        for ((own, row), absent) in own.into_iter().zip(theirs).zip(absent) {
            if row.request != own.request {
                let what = row.request.kind();
                let [answer, if_absent] = [row.request, absent.request].map(|it| blue.call(it));
                assert!(
                    answer.is_denial() || row.needs.is_empty(),
                    "{what} with {name}: {answer:?}"
                );
                assert_tells_nothing(&what, name, &said(&answer.text), &said(&if_absent.text));
            }
        }
    }

    // Red's handles, with blue's own names wherever a request has room for one.
    for (receipt, topic) in [(red.lease, "red.topic"), (red.shared_lease, SHARED)] {
        let stolen = Handles {
            position: position_in("red.topic"),
            receipt: receipt.to_string(),
            half_id: red.half.id,
            transaction_id: red.half.to_string(),
            recall_handle: String::new(),
        };
        let [own, theirs] = [&handles, &stolen].map(|it| rows(protocol, OWN, it));
        for (own, row) in own.into_iter().zip(theirs) {
            if row.request != own.request {
                let (what, answer) = (row.request.kind(), blue.call(row.request));
                assert!(!said(&answer.text).contains(MARK), "{what}: {answer:?}");
                assert!(answer.outcome().is_err(), "{what} on {topic}");
            }
        }
    }
    if protocol == Protocol::RocketMq {
        let listed = blue.ok(request(206, "")).text;
        assert!(
            listed.contains("blue%topic") && !said(&listed).contains(MARK),
            "{listed}"
        );
        let groups = |team| {
            Acl::allow(
                team,
                AclOperation::Read,
                ResourceType::Group,
                &format!("{team}-"),
            )
            .prefixed()
        };
        let dead_letters =
            |team| Acl::allow(team, AclOperation::Read, ResourceType::Topic, ".DLQ.");
        let granted = [RED, BLUE].map(|team| [groups(team), dead_letters(team).prefixed()]);
        root.add_acls(granted.as_flattened()).unwrap();
        // The teams' queue groups have used up their shares of dead-letter topics.
        let (mut admin, mut owner) = (open(protocol, ROOT), open(protocol, RED));
        admin.ok(send_back("blue-g", handles.position, -1));
        for level in [18, -1] {
            admin.ok(send_back("red-g", position_in("red.topic"), level));
        }
        assert!(
            owner
                .ok(pull(11, "%DLQ%red-g", "red-g"))
                .text
                .contains("red.value")
        );
        read_copies(&mut blue);
        guess_positions(&mut blue, red);
        let copied = admin.ok(pull(11, "%DLQ%blue-g", "root"));
        assert!(messages(&copied.reply).len() > 1 && !said(&copied.text).contains(MARK));
        root.remove_acls(granted.as_flattened()).unwrap();
    }
}

/// Blue may read every dead-letter topic by name, and still not those with red's messages.
fn read_copies(blue: &mut Session) {
    for topic in ["%DLQ%red-g", "%RETRY%red-g"] {
        let copy = rows::send(310, topic, b"m", &[("RETRY_TOPIC", "blue%topic")]);
        for request in [pull(11, topic, "blue-g"), rows::search(topic), copy] {
            let answer = blue.call(request);
            assert!(answer.is_denial(), "{topic}: {answer:?}");
            assert!(!said(&answer.text).contains(MARK), "{answer:?}");
        }
    }
}

/// The first messages of every partition, and red's half message as if it were in each.
fn guess_positions(blue: &mut Session, red: &Team) {
    let mut found = 0;
    for first in (0..PARTITIONS).map(|partition| partition << OFFSET_BITS) {
        let held = HELD | first | (red.half.id % (1 << OFFSET_BITS));
        for position in [first, held] {
            let copy = send_back("blue-g", position, -1);
            for request in [view(position), copy, end_half(position, red.half.id)] {
                let answer = blue.call(request);
                assert!(
                    !said(&answer.text).contains(MARK),
                    "{position:X}: {answer:?}"
                );
                found += usize::from(answer.text.contains("blue.value"));
            }
        }
    }
    assert!(found > 0, "the guesses reach no message at all");
}
