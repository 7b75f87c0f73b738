//! The manager of topics: the one writer of the catalog, on shard 0.
//!
//! Changes are made one at a time: commit the intent, order it on every lane, confirm it, raise the
//! store's generation, publish the catalog to every shard, and only then answer. After a crash the
//! intent is carried out again before anything is served.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use millrace_io::disk::Disk;
use millrace_state::catalog::CatalogEntry;
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Catalog, Error, Outcome};

use crate::Shard;
use crate::budget::Budget;
use crate::mesh::Answer;
use crate::replica::{Replica, ReplicaError, Site};
use crate::store::{Identity, Layout};

pub(crate) struct Controller {
    replica: Replica<Catalog>,
    disk: Rc<dyn Disk>,
    layout: Layout,
    identity: Cell<Identity>,
    /// A connection has one change waiting at a time, which bounds this queue.
    turn: Rc<Budget>,
    /// Why no change can be made, once the catalog's log has failed or closed.
    stopped: RefCell<Option<Error>>,
}

impl Shard {
    /// Makes a topic change. Every shard has the new catalog by the time it is answered.
    pub fn change_topic(self: &Rc<Self>, name: &str, change: TopicChange) -> Answer<Plan> {
        let name = name.to_owned();
        self.on_shard(0, move |shard, responder| {
            let shard = shard.clone();
            shard.clone().host.spawn(Box::pin(async move {
                responder.send(shard.controller().change(&shard, &name, &change).await);
            }));
        })
    }
}

impl Controller {
    pub async fn open(site: Site, layout: Layout) -> Result<Self, ReplicaError> {
        Ok(Self {
            disk: site.disk.clone(),
            replica: Replica::open(site).await?,
            identity: Cell::new(layout.identity),
            layout,
            turn: Budget::new(1),
            stopped: RefCell::default(),
        })
    }

    /// Records the lanes, which are all open by now, and finishes an interrupted change.
    pub async fn start(&self, shard: &Rc<Shard>) -> Result<(), Error> {
        // The store must count a lane before the catalog can place anything on it: a lane that it
        // does not count is made afresh at the next start.
        let lanes = shard.lane_count();
        self.identity.set(Identity {
            lanes,
            ..self.identity.get()
        });
        self.raise_generation().await?;
        if self.replica.state().lanes().len() < lanes as usize {
            self.commit(CatalogEntry::Lanes(lanes)).await?;
        }
        self.carry_out(shard).await?;
        self.publish(shard).await
    }

    pub fn check_running(&self) -> Result<(), Error> {
        self.stopped.borrow().clone().map_or(Ok(()), Err)
    }

    /// Waits for the change under way, then closes the catalog's log.
    pub async fn close(&self) -> Result<(), Error> {
        let _turn = self.turn.reserve(1).await;
        self.check_running()?;
        self.stopped.replace(Some(Error::ShuttingDown {
            outcome: Outcome::NotAccepted,
        }));
        self.replica.log().close().await.map_err(failed)?;
        self.raise_generation().await
    }

    async fn change(
        &self,
        shard: &Rc<Shard>,
        name: &str,
        change: &TopicChange,
    ) -> Result<Plan, Error> {
        let _turn = self.turn.reserve(1).await;
        self.check_running()?;
        self.carry_out(shard).await?;
        let partitions_max = shard.options.partitions_max;
        let plan = self.replica.state().plan(name, change, partitions_max)?;
        let Some(entry) = plan.entry.clone() else {
            return Ok(plan);
        };
        self.commit(entry).await?;
        if *change == TopicChange::Delete {
            // Clients that the deletion interrupts must then find the topic gone.
            self.publish(shard).await?;
        }
        self.carry_out(shard).await?;
        let (partitions, revision) = (plan.topic.partitions.len(), plan.topic.revision);
        let action = match change {
            TopicChange::Define { .. } => "defined",
            TopicChange::Truncate { .. } => "truncated",
            TopicChange::Delete => "deleted",
        };
        tracing::info!(topic = name, partitions, revision, "topic {action}");
        Ok(plan)
    }

    /// Finishes the catalog's intent, if it has one.
    async fn carry_out(&self, shard: &Rc<Shard>) -> Result<(), Error> {
        let catalog = self.replica.state().clone();
        let order = |lane| {
            let order = catalog.order_for(lane)?;
            Some(shard.on_lane(lane, move |lane, responder| lane.obey(order, responder)))
        };
        let answers: Vec<Answer<()>> = catalog.lanes().filter_map(order).collect();
        if answers.is_empty() {
            return Ok(());
        }
        for answer in answers {
            answer.await.map_err(failed)?;
        }
        // Before the confirmation, so that a failure here is tried again with the intent.
        self.raise_generation().await?;
        self.commit(CatalogEntry::Confirm).await?;
        self.publish(shard).await
    }

    async fn commit(&self, entry: CatalogEntry) -> Result<(), Error> {
        self.replica.propose(entry.encode().into());
        self.replica.settle().await.map_err(|error| {
            tracing::error!(%error, "the catalog has stopped taking changes");
            self.stopped.replace(Some(Error::StorageFailed {
                reason: format!("catalog: {error}"),
                outcome: Outcome::NotAccepted,
            }));
            failed(error)
        })
    }

    async fn raise_generation(&self) -> Result<(), Error> {
        let mut identity = self.identity.get();
        let raised = self.layout.raise(&*self.disk, &mut identity).await;
        self.identity.set(identity);
        raised.map_err(|error| failed(format!("the store's identity cannot be written: {error}")))
    }

    async fn publish(&self, shard: &Rc<Shard>) -> Result<(), Error> {
        let catalog = Arc::new(self.replica.state().clone());
        let send = |index| {
            let catalog = catalog.clone();
            shard.on_shard(index, move |shard, responder| {
                shard.set_catalog(catalog);
                responder.send(Ok(()));
            })
        };
        let answers: Vec<Answer<()>> = (0..shard.options.cores.len()).map(send).collect();
        for answer in answers {
            answer.await?;
        }
        Ok(())
    }
}

/// A committed intent is carried out sooner or later, so no failure here is a clean refusal.
fn failed(reason: impl ToString) -> Error {
    Error::StorageFailed {
        reason: reason.to_string(),
        outcome: Outcome::Unknown,
    }
}
