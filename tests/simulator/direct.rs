//! TRANSITIONAL

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::Shard;
use millrace_broker::api::{Fetched, Isolation, NewBatch, Routing, Written};
use millrace_broker::lane::Append;
use millrace_broker::services::records::{FetchPlan, Fetcher, Validator, Want};
use millrace_replication::Answer;
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Error, LaneId, Topic};

pub struct Fetch {
    pub wants: Vec<Want>,
    pub bytes_max: usize,
    pub deadline: Option<Duration>,
    pub past_end_fails: bool,
}

pub trait Direct {
    async fn change_topic(&self, name: &str, change: TopicChange) -> Result<Plan, Error>;
    fn append(&self, lane: LaneId, append: Append, may_forward: bool) -> Answer<Written>;
    async fn pack(&self, batch: &mut NewBatch, topic: &Topic);
    async fn fetch_as(
        &self,
        isolation: Isolation,
        fetch: &Fetch,
        interrupted: impl Future<Output = ()>,
    ) -> Fetched;
    async fn fetch(&self, fetch: &Fetch, interrupted: impl Future<Output = ()>) -> Fetched {
        self.fetch_as(Isolation::Committed, fetch, interrupted)
            .await
    }
}

impl Direct for Shard {
    async fn change_topic(&self, name: &str, change: TopicChange) -> Result<Plan, Error> {
        millrace_broker::services::catalog::change_topic(self, Default::default(), name, change)
            .await
    }
    fn append(&self, lane: LaneId, append: Append, may_forward: bool) -> Answer<Written> {
        (**self).append(
            lane,
            append,
            if may_forward {
                Routing::Forward
            } else {
                Routing::Redirect
            },
        )
    }
    async fn pack(&self, batch: &mut NewBatch, topic: &Topic) {
        Validator::new(self.context.clone(), Rc::default())
            .pack(batch, topic)
            .await
    }
    async fn fetch_as(
        &self,
        isolation: Isolation,
        fetch: &Fetch,
        interrupted: impl Future<Output = ()>,
    ) -> Fetched {
        let plan = FetchPlan {
            wants: fetch.wants.clone(),
            bytes_max: fetch.bytes_max,
            deadline: fetch.deadline,
            past_end_fails: fetch.past_end_fails,
            isolation,
            routing: Routing::Redirect,
        };
        self.service::<Fetcher>().fetch(&plan, interrupted).await
    }
}
