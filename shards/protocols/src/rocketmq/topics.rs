//! Finding the topic that a client names, and making it on first use.

use millrace_broker::api::{Caller, ChangeTopic, ChangeTopicError, Mode, TopicHandle};
use millrace_state::Error;
use millrace_state::topics::{Expect, TopicChange};

use super::names::stored_name;
use super::refusal::Refusal;

/// The topic that clients call `name`, if the caller may use it as `M` says.
pub fn find<M: Mode>(caller: &Caller, name: &str) -> Result<TopicHandle<M>, Refusal> {
    Ok(caller.topic(&*stored_name(name)?)?)
}

/// As [`find`]. A missing topic is made if the broker's settings and the caller's rights allow that,
/// with the default count of partitions unless one is given.
pub async fn find_or_create<M: Mode>(
    caller: &Caller,
    name: &str,
    partitions: Option<u32>,
) -> Result<TopicHandle<M>, Refusal> {
    let name = &*stored_name(name)?;
    match caller.topic(name) {
        Err(Error::TopicNotFound { .. }) if caller.rocketmq_creates_topics() => {}
        found => return Ok(found?),
    }
    let change = TopicChange::Define {
        expect: Expect::Absent,
        partitions,
        settings: Vec::new(),
    };
    // Boxed, or every send would carry room for it.
    match Box::pin(caller.for_request().send(ChangeTopic::new(name, change))).await {
        Ok(_) | Err(ChangeTopicError::Other(Error::TopicExists { .. })) => Ok(caller.topic(name)?),
        Err(error) => Err(error.into()),
    }
}
