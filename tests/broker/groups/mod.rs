//! Wire v2 consumer groups, their offsets, and the tools that look after them.

mod cli;
mod durability;
mod filters;
mod lag;
mod offsets;
mod protocol;
mod rust_client;
mod stock_sequences;

use crate::support::command::*;
use crate::support::{Batch, Broker, Client, Fields, Setup, WireError, payload};

const DESCRIBE_GROUP: u16 = 0x4005;
const RESET_GROUP: u16 = 0x4006;
const DELETE_GROUP: u16 = 0x4007;

/// A setup in which no member times out, however slow the machine.
fn patient() -> Setup {
    Setup::new().set("broker.group_session_timeout", "1h")
}

/// A patient broker with the topic `t`, and a connection to it.
fn start(partitions: i32) -> (Broker, Client) {
    start_on(patient(), partitions)
}

fn start_on(setup: Setup, partitions: i32) -> (Broker, Client) {
    let broker = setup.start();
    let mut client = broker.client();
    client.create("t", partitions);
    (broker, client)
}

/// Appends `count` records to a partition of `t`, each valued `<partition>.<offset>`.
fn append(client: &mut Client, partition: i32, count: u64) {
    let end = client.offsets("t", partition).end;
    let values = (end..end + count).map(|offset| format!("{partition}.{offset}"));
    client.publish(&Batch::of("t", partition, values));
}

fn committed(client: &mut Client, group: &str, partition: i32) -> u64 {
    let line = format!("topic=t partition={partition} group={group}");
    client.ok(FETCH_OFFSET, &line)["offset"].parse().unwrap()
}

/// A member of a group on `t`, as it last heard of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Member {
    group: String,
    id: String,
    generation: u64,
    partitions: Vec<i32>,
}

impl Member {
    #[track_caller]
    fn join(client: &mut Client, group: &str, name: &str) -> Self {
        let line = format!("topic=t group={group} member={name}");
        Self::parse(group, &client.ok(JOIN_GROUP, &line).line)
    }

    /// As strict as the pattern of the Java SDK.
    #[track_caller]
    fn parse(group: &str, line: &str) -> Self {
        let rest = line.strip_prefix("OK generation=").expect(line);
        let (generation, rest) = rest.split_once(" member=").expect(line);
        let (id, rest) = rest.split_once(" assignments=[").expect(line);
        let numbers = rest.split_once(']').expect(line).0.split_terminator(' ');
        Self {
            group: group.into(),
            id: id.into(),
            generation: generation.parse().unwrap(),
            partitions: numbers.map(|number| number.parse().unwrap()).collect(),
        }
    }

    /// The fields that name it, followed by `more`.
    fn says(&self, more: &str) -> String {
        let Self {
            group,
            id,
            generation,
            ..
        } = self;
        format!("topic=t group={group} member={id} generation={generation} {more}")
    }

    fn try_call(&self, client: &mut Client, command: u16, more: &str) -> Result<String, WireError> {
        let reply = client.call(command, payload::request_line(&self.says(more)))?;
        Ok(String::from_utf8(reply).unwrap())
    }

    #[track_caller]
    fn commit(&self, client: &mut Client, offsets: &str) -> Fields {
        client.ok(BATCH_COMMIT, &self.says(&format!("offsets={offsets}")))
    }

    /// Learns of a later generation from a heartbeat, and takes it up.
    #[track_caller]
    fn follow(&mut self, client: &mut Client) {
        let error = client.error(HEARTBEAT, &self.says(""));
        self.generation = error.fields["current"].parse().unwrap();
        *self = Self::parse(&self.group, &client.ok(SYNC_GROUP, &self.says("")).line);
    }
}

/// Asserts that the members share `partitions` evenly, each partition having one owner.
#[track_caller]
fn assert_shared(members: &[&Member], partitions: i32) {
    let shares = members.iter().map(|member| member.partitions.clone());
    let mut all: Vec<i32> = shares.flatten().collect();
    all.sort();
    assert!(all.into_iter().eq(0..partitions), "{members:?}");
    let fair = partitions as usize / members.len();
    let is_even = |member: &&Member| (fair..=fair + 1).contains(&member.partitions.len());
    assert!(members.iter().all(is_even), "{members:?}");
}
