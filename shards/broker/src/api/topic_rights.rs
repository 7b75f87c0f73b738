//! The rights that each change to a topic needs.

use millrace_model::acl::AclOperation::{self, Alter, AlterConfigs, Create, Delete};
use millrace_model::acl::ResourceType;
use millrace_state::Error;
use millrace_state::topics::{Expect, Plan, TopicChange};

use super::scope::Scope;
use crate::services::catalog::{Changed, plan_topic};

/// A change that its caller may ask for.
pub(super) struct Authorized {
    /// "Create or alter" becomes one of the two, for a caller who may do only that. The catalog's
    /// leader then decides whether the topic exists.
    pub change: TopicChange,
    /// What was asked if that differs, with the right that it lacks.
    narrowed: Option<(TopicChange, AclOperation)>,
}

pub(super) fn authorize(
    scope: &Scope,
    name: &str,
    asked: TopicChange,
) -> Result<Authorized, Error> {
    let allowed = scope.rights().on(ResourceType::Topic, name);
    let lacked = |needs: &[AclOperation]| needs.iter().copied().find(|need| !allowed.has(*need));
    let (lacked, narrowed) = match &asked {
        TopicChange::Truncate { .. } | TopicChange::Delete => (lacked(&[Delete]), None),
        TopicChange::Access { .. } => (lacked(&[AlterConfigs]), None),
        TopicChange::Define {
            expect,
            partitions,
            settings,
        } => {
            let to_alter = lacked(match (partitions, settings.is_empty()) {
                (None, _) => &[AlterConfigs],
                (Some(_), true) => &[Alter],
                (Some(_), false) => &[Alter, AlterConfigs],
            });
            match (expect, lacked(&[Create]), to_alter) {
                (Expect::Present, _, lacked) | (Expect::Absent, lacked, _) => (lacked, None),
                (Expect::Either, None, Some(lacked)) => (None, Some((Expect::Absent, lacked))),
                (Expect::Either, Some(lacked), None) => (None, Some((Expect::Present, lacked))),
                (Expect::Either, lacked, _) => (lacked, None),
            }
        }
    };
    if let Some(operation) = lacked {
        return Err(scope.refuse(ResourceType::Topic, operation, name));
    }
    let kept = narrowed.map(|(_, lacked)| (asked.clone(), lacked));
    let mut change = asked;
    if let (TopicChange::Define { expect, .. }, Some((only, _))) = (&mut change, narrowed) {
        *expect = only;
    }
    Ok(Authorized {
        change,
        narrowed: kept,
    })
}

impl Authorized {
    /// The result of what was asked, given that of [`Authorized::change`].
    pub fn finish(
        &self,
        scope: &Scope,
        name: &str,
        result: Result<Changed, Error>,
    ) -> Result<Changed, Error> {
        match (&self.narrowed, result) {
            (
                Some((asked, lacked)),
                Err(Error::TopicExists { .. } | Error::TopicNotFound { .. }),
            ) => {
                // Programs create their topics at every start.
                match plan_topic(&scope.router, &scope.router.catalog(), name, asked) {
                    Ok(plan @ Plan { entry: None, .. }) => Ok(plan.into()),
                    _ => Err(scope.refuse(ResourceType::Topic, *lacked, name)),
                }
            }
            (_, result) => result,
        }
    }

    pub fn audit(&self, scope: &Scope, name: &str, result: &Result<Changed, Error>) {
        let action = match (&self.change, result) {
            (_, Ok(changed)) if !changed.is_changed => return,
            (TopicChange::Delete, _) => "topic.delete",
            (TopicChange::Truncate { .. }, _) => "topic.truncate",
            (TopicChange::Access { .. }, _) => "topic.alter",
            (TopicChange::Define { expect, .. }, result) => {
                let is_first = result.as_ref().is_ok_and(|it| it.topic.revision == 1);
                match *expect == Expect::Absent || (*expect == Expect::Either && is_first) {
                    true => "topic.create",
                    false => "topic.alter",
                }
            }
        };
        let mut detail = Vec::new();
        if let TopicChange::Define {
            partitions,
            settings,
            ..
        } = &self.change
        {
            detail.extend(partitions.map(|count| format!("partitions={count}")));
            detail.extend(settings.iter().map(|(name, it)| format!("{name}={it}")));
        }
        scope.audit_change(action, name, detail.join(" "), result);
    }
}
