//! The requests that no other client sends, through any node, and waits that only a hang-up ends.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{poll_once, zip};
use millrace_broker::api::{
    CheckEpoch, ConfigureQueue, DeleteGroup, DeleteOffsets, DeleteRecords, DescribeGroup,
    DescribeKafkaGroup, DescribeProducers, DescribeTopic, FetchOffsets, FetchOptions,
    FindEpochEnds, FindOffsets, Isolation, ListGroups, ListOffsets, ListTopicTransactions,
    ListTopics, ListTransactions, Mode, OffsetQuery, PartitionHandle, PendingOffsets, Pop,
    PopOptions, Read, Redrive, RegisterGroup, ReportCluster, ResetGroup, ResetTo, Routing,
    SetGroupFilter, StartPosition, Subscribe, TopicHandle,
};
use millrace_model::Offset;
use millrace_state::Placement;
use millrace_state::filter::Filter;
use millrace_state::groups::Subscription;

use super::connection::{ADMIN, Broker, send, served};
use super::records::plain_message;
use crate::client::{Client, fetch_options};

const TOPIC: &str = "visited";
/// It has no records.
const EMPTY_TOPIC: &str = "empty";
const GROUP: &str = "visitors";
const FOREVER: Duration = Duration::from_secs(300);
/// Shorter than the time after which a forwarded wait is made again.
const WAKE_MS_MAX: u64 = 300;

/// One connection's requests about one partition, which nobody else writes.
struct Visit<'a> {
    broker: &'a Broker,
    client: &'a Client,
    partition: i64,
    place: Placement,
}

pub async fn run_client(broker: Rc<Broker>) {
    let (topic, world) = (broker.add_topic(TOPIC, 3, &[]).await, &broker.world);
    broker.add_topic(EMPTY_TOPIC, 3, &[]).await;
    let mut turn = world.number(..7);
    let step = async |client: &Client| {
        let partition = world.number(..3) as i64;
        let place = topic.partitions[partition as usize];
        let visit = Visit {
            broker: &broker,
            client,
            partition,
            place,
        };
        let is_forwarded = !client.caller.routes().leads(place.lane);
        world.count(
            "requests: to a node that does not lead",
            is_forwarded.into(),
        );
        turn += 1;
        match turn % 7 {
            0 => {
                broker
                    .attempt(client, "hang-ups: offset queries", visit.query_offsets())
                    .await
            }
            1 => {
                broker
                    .attempt(client, "hang-ups: long polls", visit.long_poll())
                    .await
            }
            2 => {
                broker
                    .attempt(client, "hang-ups: subscriptions", visit.subscribe())
                    .await
            }
            3 => {
                broker
                    .attempt(client, "hang-ups: group changes", visit.change_group())
                    .await
            }
            4 => {
                broker
                    .attempt(client, "hang-ups: listings", visit.list())
                    .await
            }
            5 => {
                broker
                    .interrupt(client, "hang-ups: long polls", visit.fetch_forever())
                    .await
            }
            _ => {
                broker
                    .interrupt(client, "hang-ups: POPs", visit.pop_forever())
                    .await
            }
        }
    };
    broker.repeat(ADMIN, step).await;
}

fn no_filter() -> Filter {
    Filter::parse(None, None).unwrap()
}

impl Visit<'_> {
    fn topic<M: Mode>(&self, name: &str) -> TopicHandle<M> {
        served("a look-up", self.client.caller.topic(name))
    }

    async fn publish(&self) -> u64 {
        served(
            "a publish",
            self.client.publish(self.place, plain_message(10)).await,
        )
    }

    fn waiting_options(&self) -> FetchOptions {
        FetchOptions {
            deadline: Some(self.client.caller.host().now() + FOREVER),
            bytes_min: self.broker.world.pick(&[1, 20]),
            ..fetch_options(1000)
        }
    }

    async fn query_offsets(&self) {
        let Self {
            client, partition, ..
        } = *self;
        let (last, topic, readable) = (
            Offset(self.publish().await),
            &self.topic(TOPIC),
            &self.topic(TOPIC),
        );
        let start = send(
            client,
            DeleteRecords {
                topic: TOPIC,
                partition,
                before: Some(last),
            },
        )
        .await;
        let list = ListOffsets {
            topic,
            partitions: partition..partition + 1,
            routing: Routing::Forward,
        };
        let extent = send(client, list).await[0];
        ensure!(
            (start, extent.start, extent.end) == (last, last, last + 1),
            "{extent:?} is not only {last}"
        );

        let handle = PartitionHandle::new(topic, partition).unwrap();
        let queries = [
            OffsetQuery::Earliest,
            OffsetQuery::AtTime(0),
            OffsetQuery::Newest,
        ];
        let find = FindOffsets {
            queries: queries.map(|query| (handle, query)).into(),
            isolation: Isolation::Committed,
        };
        let mut epoch = 0;
        for (query, found) in queries.iter().zip(send(client, find).await) {
            let found = served("a search for an offset", found);
            ensure!(
                found.is_some_and(|it| it.offset == last),
                "{query:?} is {found:?}, not {last}"
            );
            epoch = found.unwrap().leader_epoch;
        }
        let ends = send(
            client,
            FindEpochEnds {
                queries: vec![(handle, epoch), (handle, 0)],
            },
        )
        .await;
        ensure!(
            ends[0] == Ok(Some(last + 1)) && ends[1].is_ok(),
            "the epochs end at {ends:?}"
        );
        send(
            client,
            CheckEpoch {
                topic: readable,
                partition,
                epoch,
                offset: last + 1,
            },
        )
        .await;
        send(
            client,
            DescribeProducers {
                topic: readable,
                partition,
            },
        )
        .await;
        self.broker.world.count("requests: offset queries", 1);
    }

    async fn long_poll(&self) {
        let (world, next) = (&self.broker.world, self.publish().await + 1);
        let fetch = self.client.fetch(self.place, next, self.waiting_options());
        let publish = async {
            world.sleep_ms(..50).await;
            self.publish().await
        };
        let (page, _) = self
            .broker
            .within(WAKE_MS_MAX, "a long poll", zip(fetch, publish))
            .await;
        let is_woken = served("a long poll", page).next_offset.0 > next;
        ensure!(
            is_woken || self.client.caller.is_hung_up(),
            "a long poll ended with no records"
        );
        world.count("requests: long polls woken", is_woken.into());
    }

    async fn subscribe(&self) {
        let (topic, partition) = (&self.topic(TOPIC), self.partition);
        let subscribe = || Subscribe {
            topic,
            partition,
            group: GROUP.into(),
        };
        let start = StartPosition {
            topic,
            partition,
            group: GROUP,
            member: None,
            filter: &no_filter(),
        };
        send(self.client, start).await;
        let mut first = send(self.client, subscribe()).await;
        self.broker.world.sleep_ms(20..50).await;
        let ended = poll_once(&mut first).await;
        ensure!(
            ended.is_none(),
            "a subscription that nobody replaced ended with {ended:?}"
        );
        let _second = send(&self.broker.connect(ADMIN), subscribe()).await;
        served(
            "a subscription",
            self.broker
                .within(WAKE_MS_MAX, "a replaced subscription", first)
                .await,
        );
        self.broker
            .world
            .count("requests: subscriptions replaced", 1);
    }

    async fn change_group(&self) {
        let (client, group, topic) = (self.client, GROUP, &self.topic(TOPIC));
        send(
            client,
            RegisterGroup {
                group,
                subscription: Subscription::Topic(TOPIC.into()),
            },
        )
        .await;
        send(
            client,
            SetGroupFilter {
                group,
                filter: no_filter(),
            },
        )
        .await;
        send(
            client,
            ResetGroup {
                group,
                topic,
                partition: None,
                to: ResetTo::Latest,
            },
        )
        .await;
        send(
            client,
            DeleteOffsets {
                group,
                partitions: vec![(topic, self.partition)],
            },
        )
        .await;
        let fetched = send(
            client,
            FetchOffsets {
                group,
                partitions: None,
                pending: PendingOffsets::Wait,
            },
        )
        .await;
        ensure!(
            fetched.offsets[TOPIC].len() == 2,
            "three commits less one are {:?}",
            fetched.offsets
        );
        send(
            client,
            DescribeGroup {
                group,
                waits_for_stable: true,
            },
        )
        .await;
        send(client, DeleteGroup { group }).await;
        self.broker.world.count("requests: group changes", 1);
    }

    async fn list(&self) {
        let (client, topic) = (self.client, &self.topic(TOPIC));
        send(client, ListTopics).await;
        send(client, DescribeTopic { topic }).await;
        send(client, ListGroups).await;
        send(client, DescribeKafkaGroup { group: "kafka" }).await;
        send(
            client,
            ListTransactions {
                after: "",
                only_unfinished: false,
            },
        )
        .await;
        send(client, ListTopicTransactions { topic, after: "" }).await;
        send(
            client,
            ReportCluster {
                partitions_max: 100,
            },
        )
        .await;
        let (topic, group) = (&self.topic(EMPTY_TOPIC), "idle");
        send(
            client,
            ConfigureQueue {
                topic,
                group: group.into(),
                filter: None,
                settings: Vec::new(),
            },
        )
        .await;
        send(client, Redrive { group, topic: None }).await;
        self.broker.world.count("requests: listings", 1);
    }

    async fn fetch_forever(&self) {
        let place = self.topic::<Read>(EMPTY_TOPIC).partitions[self.partition as usize];
        let mut options = self.waiting_options();
        options.filter = Filter::parse(self.broker.world.pick(&[None, Some("tag")]), None).unwrap();
        served("a long poll", self.client.fetch(place, 0, options).await);
        ensure!(self.client.caller.is_hung_up(), "a long poll ended early");
    }

    async fn pop_forever(&self) {
        let options = &PopOptions {
            group: "idle".into(),
            filter: no_filter(),
            is_ordered: false,
            count: 1,
            invisible_ms: 1000,
            wait: FOREVER,
            worker: ADMIN.into(),
            start: Default::default(),
            rocketmq: None,
        };
        send(
            self.client,
            Pop {
                topic: &self.topic(EMPTY_TOPIC),
                options,
            },
        )
        .await;
        ensure!(self.client.caller.is_hung_up(), "a POP ended early");
    }
}
