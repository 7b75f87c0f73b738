//! Changes to topics, with Kafka's codes for their failures.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::TopicName;
use millrace_broker::api::{ChangeTopics, Describe, Feedback, TopicHandle};
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_model::topic::is_valid_topic_name;
use millrace_runtime::pace;
use millrace_state::topics::{Expect, RESERVED_NAME, TopicChange};
use millrace_state::{Error, Outcome};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::throttle::feedback;

/// The topic as it is or would be after a change.
pub(super) type Changed = Result<TopicHandle<Describe>, Refusal>;

/// The changes for some of a request's topics, to be made together.
#[derive(Default)]
pub(super) struct Batch<'a> {
    changes: Vec<(&'a str, TopicChange)>,
    /// One for each topic, set if it was refused at once.
    refusals: Vec<Option<Refusal>>,
}

impl<'a> Batch<'a> {
    /// How many topics to add to one.
    pub const TOPICS: usize = ChangeTopics::BATCH;

    pub async fn add(&mut self, name: &'a str, change: Result<TopicChange, Refusal>) {
        self.refusals
            .push(change.map(|change| self.changes.push((name, change))).err());
        pace().await;
    }

    /// Makes the changes, or only checks them. There is a result for each topic that was added.
    pub async fn send(self, call: &Call, validate_only: bool) -> Vec<Changed> {
        let mut made = Ok(Vec::new().into_iter());
        if !self.changes.is_empty() {
            let request = ChangeTopics {
                changes: self.changes,
                is_dry_run: validate_only,
            };
            made = call.send(request).await.map(Vec::into_iter);
        }
        let mut next = || match &mut made {
            Ok(results) => results.next().expect("each change has a result"),
            Err(error) => Err(error.clone()),
        };
        let result = |refused: Option<Refusal>| match refused {
            Some(refused) => Err(refused),
            None => (next().map(|it| it.topic)).map_err(|error| refusal(call, error)),
        };
        self.refusals.into_iter().map(result).collect()
    }
}

pub(super) fn refusal(call: &Call, error: Error) -> Refusal {
    match error {
        Error::OverQuota if feedback(call.api.key, call.version) == Feedback::PauseAndRefusal => {
            let reason = "controller_mutation_rate is exceeded; retry after the throttle time";
            Refusal::new(Code::ThrottlingQuotaExceeded, reason)
        }
        // The one code on which admin clients look for another node and try again.
        Error::NotReady
        | Error::NotLeader {
            outcome: Outcome::NotAccepted,
            ..
        } => Refusal::new(Code::NotController, error.to_string()),
        error => error.into(),
    }
}

/// Makes one change, or only checks it.
pub(super) async fn change(
    call: &Call,
    name: &str,
    change: TopicChange,
    validate_only: bool,
) -> Changed {
    let mut batch = Batch::default();
    batch.add(name, Ok(change)).await;
    batch.send(call, validate_only).await.remove(0)
}

/// The error for an invalid definition. As in Kafka, a bad name, or a topic that exists or is missing,
/// is reported before `refusal`.
pub(super) async fn refuse(call: &Call, name: &str, expect: Expect, refusal: Refusal) -> Refusal {
    let bare = TopicChange::Define {
        expect,
        partitions: None,
        settings: Vec::new(),
    };
    let checked = change(call, name, bare, true).await;
    // The check used the default partition count, so a limit that it hit may not apply.
    (checked.err().filter(|it| it.code != Code::PolicyViolation)).unwrap_or(refusal)
}

/// Creates, with the defaults, those of the topics that are missing. Gives the code for each
/// that was refused for good.
pub(super) async fn create_missing<'a>(
    call: &Call,
    mut names: impl Iterator<Item = &'a TopicName>,
) -> BTreeMap<TopicName, Code> {
    let mut refused = BTreeMap::new();
    loop {
        let (mut batch, mut missing) = (Batch::default(), BTreeSet::new());
        while missing.len() < Batch::TOPICS
            && let Some(name) = names.next()
        {
            let allowed = call.session.caller.operations(ResourceType::Topic, name);
            let is_missing = allowed.has(AclOperation::Describe)
                && matches!(
                    call.topic::<Describe>(name),
                    Err(Error::TopicNotFound { .. })
                );
            if is_missing && is_valid_topic_name(name) && name.as_str() != RESERVED_NAME {
                match allowed.has(AclOperation::Create) {
                    true => _ = missing.insert(name),
                    // Its client waits for somebody else to create it.
                    false => _ = refused.insert(name.clone(), Code::UnknownTopicOrPartition),
                }
            }
            pace().await;
        }
        if missing.is_empty() {
            return refused;
        }
        for name in &missing {
            let define = TopicChange::Define {
                expect: Expect::Either,
                partitions: None,
                settings: Vec::new(),
            };
            batch.add(name, Ok(define)).await;
        }
        for (name, created) in missing.into_iter().zip(batch.send(call, false).await) {
            let code = created.err().map(|refusal| call.failed(refusal).code);
            refused.extend(
                code.filter(|code| !code.is_retriable())
                    .map(|code| (name.clone(), code)),
            );
        }
    }
}
