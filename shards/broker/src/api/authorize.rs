//! Holds a caller to its rights. Every refusal is made here, and so is counted and audited.
//!
//! A name is authorized before it is looked up, so a refusal does not tell whether it exists.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::ProducerId;
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_state::access::{AccessError, Rights, Subject, User};
use millrace_state::transactions::{Transactor, may_act_as};
use millrace_state::{Error, Operation, Topic};

use super::access::{Access, Names, Need};
use super::audit_lines::shortened;
use super::rights_cache::Known;
use super::scope::Scope;

impl Scope {
    /// As they are now. Do not keep them across a wait.
    pub fn rights(&self) -> Rc<Rights> {
        let (user, acls) = (self.user(), self.router.acls());
        let mut cached = self.rights.0.borrow_mut();
        let is_current = |known: &Known| {
            Rc::ptr_eq(&known.acls, &acls)
                && known.user.as_ref().map(Arc::as_ptr) == user.as_ref().map(Arc::as_ptr)
        };
        let known = cached.take().filter(is_current).unwrap_or_else(|| {
            let rights = Rc::new(match &user {
                None if self.has_authentication() => Rights::default(),
                user => Rights::new(&acls, user.as_ref().map(|it| self.subject_of(it)).as_ref()),
            });
            Known { user, acls, rights }
        });
        cached.insert(known).rights.clone()
    }

    fn subject_of(&self, user: &User) -> Subject {
        Subject {
            name: user.name.clone(),
            permissions: user.permissions,
            address: self.address.map(|address| address.ip()),
        }
    }

    /// For a lane that checks the caller itself. `None` while authentication is off.
    pub(super) fn subject(&self) -> Result<Option<Subject>, Error> {
        self.admit(Access::LOGIN, Names::default())?;
        Ok(self.user().map(|user| self.subject_of(&user)))
    }

    /// Refuses a caller who has `access` to no resources at all. `names` is only for the audit log.
    pub(super) fn admit_to_some<'a>(
        &self,
        needs: &[Need],
        names: impl FnOnce() -> Names<'a>,
    ) -> Result<Rc<Rights>, Error> {
        let rights = self.rights();
        let is_anonymous = rights.user().is_none() && !rights.is_administrator();
        let is_lacked = |need: &&Need| !need.is_met_by(rights.on_some(need.resource));
        let Some(&Need {
            resource,
            operation,
            ..
        }) = needs.iter().find(is_lacked)
        else {
            return match is_anonymous {
                true => Err(self.refuse_anonymous()),
                false => Ok(rights),
            };
        };
        self.note_denial(resource, operation, names().of(resource));
        Err(Error::Access(match is_anonymous {
            true => AccessError::LoginRequired,
            false => AccessError::NotAllowed {
                resource,
                operation,
                name: None,
            },
        }))
    }

    /// Refuses a caller who lacks `access` to the resources with these names.
    pub(super) fn admit(&self, access: Access, names: Names<'_>) -> Result<(), Error> {
        let rights = self.admit_to_some(access.needs, || names)?;
        for need in access.needs.iter().filter(|need| need.is_named) {
            let name = names.of(need.resource);
            let name = name.expect("a request names the resources that it needs");
            if !need.is_met_by(rights.on(need.resource, name)) {
                return Err(self.refuse(need.resource, need.operation, name));
            }
        }
        Ok(())
    }

    /// For lists, which leave out in silence what the caller may not see.
    pub fn may_on(&self, resource: ResourceType, name: &str, operation: AclOperation) -> bool {
        self.rights().on(resource, name).has(operation)
    }

    /// As [`Scope::may_on`], for a request that is refused otherwise.
    pub(super) fn authorize_name(
        &self,
        resource: ResourceType,
        name: &str,
        operation: AclOperation,
    ) -> Result<(), Error> {
        match self.may_on(resource, name, operation) {
            true => Ok(()),
            false => Err(self.refuse(resource, operation, name)),
        }
    }

    /// Refuses any user but the one who began this producer.
    pub(super) fn authorize_producer(&self, who: &Transactor) -> Result<(), Error> {
        self.authorize_producer_id(who.producer, &who.id)
    }

    pub(super) fn authorize_producer_id(
        &self,
        producer: ProducerId,
        id: &str,
    ) -> Result<(), Error> {
        match may_act_as(producer, id, self.rights().user()) {
            true => Ok(()),
            false => Err(self.refuse_producer(id)),
        }
    }

    /// Whether the caller may read or write the topic's records. Its policy holds with
    /// authentication off too.
    pub fn may(&self, topic: &Topic, operation: Operation) -> bool {
        (self.rights()).may(&self.router.context.catalog.borrow(), topic, operation)
    }

    /// As [`Scope::may`], for a request that is refused otherwise.
    pub fn authorize(&self, topic: &Topic, operation: Operation) -> Result<(), Error> {
        match self.may(topic, operation) {
            true => Ok(()),
            false => Err(self.refuse(ResourceType::Topic, operation.into(), &topic.name)),
        }
    }

    /// For a request that needs another right than to read or write, and obeys the topic's policy
    /// all the same.
    pub(super) fn authorize_by_policy(
        &self,
        topic: &Topic,
        operation: Operation,
    ) -> Result<(), Error> {
        let (catalog, rights) = (self.router.catalog(), self.rights());
        let passed = catalog.authorize(topic, operation, rights.user());
        passed.map_err(|_| self.refuse(ResourceType::Topic, operation.into(), &topic.name))
    }

    /// Whether the caller may see the topic's name, routes and offsets.
    pub fn may_describe(&self, topic: &Topic) -> bool {
        (self.rights()).may_describe(&self.router.context.catalog.borrow(), topic)
    }

    pub(super) fn refuse(
        &self,
        resource: ResourceType,
        operation: AclOperation,
        name: &str,
    ) -> Error {
        self.note_denial(resource, operation, Some(name));
        refusal(resource, operation, name)
    }

    fn refuse_producer(&self, id: &str) -> Error {
        self.note_denial(ResourceType::TransactionalId, AclOperation::Write, Some(id));
        AccessError::OthersTransaction.into()
    }

    pub(super) fn refuse_anonymous(&self) -> Error {
        self.shared.counters.denials.add(1);
        self.log_denial("request", "cluster", None);
        AccessError::LoginRequired.into()
    }

    pub(super) fn note_denial(
        &self,
        resource: ResourceType,
        operation: AclOperation,
        name: Option<&str>,
    ) {
        self.shared.counters.denials.add(1);
        self.log_denial(operation.name(), resource.name(), name);
    }
}

/// The error for a denial that has been noted.
pub(super) fn refusal(resource: ResourceType, operation: AclOperation, name: &str) -> Error {
    let name = shortened(name);
    let of_records = |operation| Error::Denied {
        topic: name.into(),
        operation,
    };
    match (resource, operation) {
        (ResourceType::Topic, AclOperation::Read) => of_records(Operation::Read),
        (ResourceType::Topic, AclOperation::Write) => of_records(Operation::Write),
        _ => Error::Access(AccessError::NotAllowed {
            resource,
            operation,
            name: Some(name.into()),
        }),
    }
}
