//! A change to one topic, with Kafka's codes for its failures.

use millrace_broker::api::{ChangeTopic, ChangeTopicError, Describe, TopicHandle};
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, Outcome};

use super::call::Call;
use super::errors::{Code, Refusal};

/// Makes a change, or only checks it. Returns the topic as it is or would be.
pub(super) async fn change(
    call: &Call,
    name: &str,
    change: TopicChange,
    validate_only: bool,
) -> Result<TopicHandle<Describe>, Refusal> {
    let request = ChangeTopic {
        is_dry_run: validate_only,
        ..ChangeTopic::new(name, change)
    };
    let changed = call.send(request).await;
    changed.map(|it| it.topic).map_err(|error| match error {
        // The one code on which admin clients look for another node and try again.
        ChangeTopicError::Other(
            Error::NotReady
            | Error::NotLeader {
                outcome: Outcome::NotAccepted,
                ..
            },
        ) => Refusal::new(Code::NotController, error.to_string()),
        ChangeTopicError::Other(error) => error.into(),
        in_use => Refusal::new(Code::PolicyViolation, in_use.to_string()),
    })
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
