//! The way from a request to its group's coordinator.

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_state::{Error, Operation};

use crate::api::scope::Scope;
use crate::routing::{Call, Routing};

pub async fn send<C: Call>(scope: &Scope, group: &str, call: C) -> Result<C::Reply, Error> {
    let lane = scope.router.catalog().coordinator(group);
    scope.router.send(lane, call, scope.routing).await
}

/// As [`send`], for a read whose client gives up if it is redirected. It is forwarded, and fails with
/// [`Error::NotReady`] unless only another node can get an answer.
pub async fn send_without_redirect<C: Call>(
    scope: &Scope,
    group: &str,
    call: C,
) -> Result<C::Reply, Error> {
    let router = &scope.router;
    let lane = router.catalog().coordinator(group);
    let sent = router.send_once(lane, call, Routing::Forward);
    sent.await.map_err(|error| {
        let status = router.cluster_status();
        let is_led_elsewhere = status
            .leader(lane)
            .is_some_and(|it| it != router.context.node);
        let must_redirect = status.is_cut_off(router.catalog().cluster().nodes.len())
            || (is_led_elsewhere && !router.can_forward::<C>());
        match error {
            Error::NotLeader { .. } if !must_redirect => Error::NotReady,
            error => error,
        }
    })
}

/// As [`send`], for a call that the coordinator checks against the group's topics.
/// `topic` is the one that the caller named, if any.
pub async fn send_as_reader<C: Call>(
    scope: &Scope,
    group: &str,
    topic: Option<&str>,
    call: C,
) -> Result<C::Reply, Error> {
    let find = |name| scope.router.catalog().topic(name).cloned();
    if let Some(name) = topic {
        scope.authorize_name(ResourceType::Topic, name, AclOperation::Read)?;
    }
    // The coordinator reports a missing topic, in the order that the protocol lays down.
    if let Some(Ok(topic)) = topic.map(find) {
        scope.authorize(&topic, Operation::Read)?;
    }
    let sent = send(scope, group, call).await;
    sent.inspect_err(|error| note_closed_topic(scope, error))
        .map_err(|error| match error {
            // A partition that is gone was deleted with its topic, unless the topic is still there.
            Error::PartitionRetired => topic.and_then(|name| find(name).err()).unwrap_or(error),
            error => error,
        })
}

/// Notes the denial, if a coordinator has refused the caller for one of its group's topics.
pub(in crate::api) fn note_closed_topic(scope: &Scope, error: &Error) {
    if let Error::Denied { .. } = error {
        scope.note_denial(ResourceType::Topic, AclOperation::Read, None);
    }
}
