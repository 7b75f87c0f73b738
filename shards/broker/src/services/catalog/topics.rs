//! Creating, altering, truncating and deleting topics.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::pace;
use millrace_state::catalog::BATCH_PROTOCOL;
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Error, LaneId, Topic};
use serde::{Deserialize, Serialize};

use super::rounds::{Changes, Plans, Rounds};
use crate::lane::Principal;
use crate::routing::{Call, Router};

/// The most topics in one call to the controller.
pub const CALL_TOPICS_MAX: usize = 512;
/// The most settings in one call, unless it has only one topic. Long ones count as several.
const CALL_SETTINGS_MAX: usize = 8192;

/// One change, for a cluster that has no batches yet.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeTopic {
    name: String,
    change: TopicChange,
    caller: Principal,
}

impl Call for ChangeTopic {
    const OP: Op = Op(3);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = Plan;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Plan>) {
        let responder = Responder::calling(move |plans: Result<Plans, Error>| {
            responder.send(plans.and_then(|mut plans| plans.remove(0)));
        });
        let changes = [(self.name, self.change)].into();
        router
            .service::<Rounds>()
            .add(changes, self.caller, responder);
    }
}

/// Makes the first of these changes, and as many after it as fit in the same round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeTopics {
    changes: Changes,
    caller: Principal,
}

/// The result of an allowed change.
#[derive(Serialize, Deserialize)]
pub struct Changed {
    /// As it is after the change, or as it was before a deletion.
    pub topic: Arc<Topic>,
    /// False if the topic was as asked already.
    pub is_changed: bool,
}

impl From<Plan> for Changed {
    fn from(plan: Plan) -> Self {
        Self {
            is_changed: plan.entry.is_some(),
            topic: plan.topic,
        }
    }
}

impl Call for ChangeTopics {
    const OP: Op = Op(140);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = Vec<Result<Changed, Error>>;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Self::Reply>) {
        let responder = Responder::calling(move |plans: Result<Plans, Error>| {
            let changed = |plan: Result<Plan, Error>| plan.map(Changed::from);
            responder.send(plans.map(|plans| plans.into_iter().map(changed).collect()));
        });
        router
            .service::<Rounds>()
            .add(self.changes, self.caller, responder);
    }
}

/// Makes the changes in order, and gives a result for each. Every live node has the new catalog by
/// the time it returns.
pub async fn change_topics(
    router: &Router,
    caller: Principal,
    changes: &[(&str, TopicChange)],
) -> Vec<Result<Changed, Error>> {
    let mut results = Vec::with_capacity(changes.len());
    while let rest @ [first, ..] = &changes[results.len()..] {
        let caller = caller.clone();
        if router.context.protocol.get() < BATCH_PROTOCOL {
            let (name, change) = to_owned(first);
            let plan = router.ask(
                LaneId::CATALOG,
                ChangeTopic {
                    name,
                    change,
                    caller,
                },
            );
            results.push(plan.await.map(Changed::from));
            continue;
        }
        let changes = next_call(rest).await;
        let count = changes.len();
        match router
            .ask(LaneId::CATALOG, ChangeTopics { changes, caller })
            .await
        {
            Ok(made) => results.extend(made.into_iter().take(count)),
            Err(error) => results.extend((0..count).map(|_| Err(error.clone()))),
        }
    }
    results
}

async fn next_call(changes: &[(&str, TopicChange)]) -> Changes {
    let (mut taken, mut weight) = (Vec::new(), 0);
    for change in changes.iter().take(CALL_TOPICS_MAX) {
        if let TopicChange::Define { settings, .. } = &change.1 {
            weight += settings
                .iter()
                .map(|(name, value)| 1 + (name.len() + value.len()) / 64)
                .sum::<usize>();
        }
        taken.push(to_owned(change));
        if weight >= CALL_SETTINGS_MAX {
            break;
        }
        pace().await;
    }
    taken.into()
}

fn to_owned((name, change): &(&str, TopicChange)) -> (String, TopicChange) {
    // Long enough to be refused as a name, and short enough to queue.
    (name.chars().take(256).collect(), change.clone())
}
