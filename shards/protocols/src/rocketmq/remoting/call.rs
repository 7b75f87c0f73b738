//! One request on its way through its handler, and the framing of its reply.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::str::FromStr;

use millrace_broker::api::{Caller, Mode, TopicHandle};
use millrace_runtime::Permit;
use millrace_state::filter::Filter;
use millrace_wire::rocketmq::Command;
use millrace_wire::splice::Splices;
use serde::de::DeserializeOwned;

use super::counters::Counters;
use crate::connection::{Held, Reply, Session};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::{filters, topics};

/// Whom a request's reply goes to.
#[derive(Clone)]
pub(super) struct ReplyTo {
    pub session: Rc<Session>,
    pub opaque: i32,
    pub is_oneway: bool,
    /// Whether only a success is answered.
    pub hides_refusal: bool,
    /// The request's place among the counters.
    pub counter: usize,
}

/// The frame of `reply`. A large body is sent from where it is.
pub(super) fn frame(reply: Command, opaque: i32) -> Reply {
    let reply = Command { opaque, ..reply };
    let mut framed = Reply::from(reply.encode_header(Splices::copied_bytes(&reply.body)));
    framed.splices.put(&mut framed.bytes, &reply.body);
    framed
}

impl ReplyTo {
    pub fn reply(&self, result: Result<Command, Refusal>) -> Reply {
        let is_silent = self.is_oneway || (self.hides_refusal && result.is_err());
        let reply = result.unwrap_or_else(|Refusal { code, remark, .. }| {
            let counters = self.session.counters();
            counters.failed_requests.add(1);
            counters.of::<Counters>().refusals[self.counter].add(1);
            tracing::debug!(peer = %self.session.peer, code, remark, "refused");
            Command::reply(code).with_remark(remark)
        });
        match is_silent {
            true => Reply::default(),
            false => frame(reply, self.opaque),
        }
    }
}

pub(super) struct Call {
    pub session: Rc<Session>,
    /// It has memory of its own, so that many requests of a connection can run at once.
    pub caller: Caller,
    pub request: Command,
    to: ReplyTo,
    permit: Cell<Option<Permit>>,
    held: RefCell<Held>,
}

impl Call {
    pub fn new(to: ReplyTo, request: Command) -> Self {
        Self {
            session: to.session.clone(),
            caller: to.session.caller.for_request(),
            held: RefCell::new(to.session.hold(0)),
            request,
            to,
            permit: Cell::new(None),
        }
    }

    pub fn optional_text(&self, name: &str) -> Option<&str> {
        self.request.fields.get(name)
    }

    pub fn text(&self, name: &str) -> Result<&str, Refusal> {
        self.optional_text(name).ok_or_else(|| missing(name))
    }

    /// It reads `true` and `false` too.
    pub fn optional_number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Refusal> {
        number(&self.request, name)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<T, Refusal> {
        self.optional_number(name)?.ok_or_else(|| missing(name))
    }

    /// The request's body.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        serde_json::from_slice(&self.request.body)
            .map_err(|error| Refusal::bad_parameter(format_args!("the body is invalid: {error}")))
    }

    /// The topic that the field `name` names.
    pub fn topic<M: Mode>(&self, name: &str) -> Result<TopicHandle<M>, Refusal> {
        topics::find(&self.caller, self.text(name)?)
    }

    /// Counts `bytes` more among the connection's buffers, until the request is answered.
    pub fn count(&self, bytes: usize) {
        let mut held = self.held.borrow_mut();
        let total = held.bytes() + bytes;
        held.resize(total);
    }

    /// The filter in two of its fields, which is counted while the request waits.
    pub fn filter(&self, type_field: &str, field: &str) -> Result<Filter, Refusal> {
        let text = |name| self.optional_text(name).unwrap_or_default();
        let filter = filters::parse(text(type_field), text(field))?;
        self.count(filters::GROWTH * text(field).len());
        Ok(filter)
    }

    /// Has the reply hold `permit` until it is sent, in place of what the caller has reserved.
    pub fn hold(&self, permit: Permit) {
        self.permit.set(Some(permit));
    }

    pub fn finish(&self, result: Result<Command, Refusal>) -> Reply {
        let mut reply = self.to.reply(result);
        reply.permit = self.permit.take();
        reply.ending_query(&self.caller)
    }
}

pub(super) fn missing(name: &str) -> Refusal {
    Refusal::bad_parameter(format_args!("the field {name} is missing"))
}

/// An empty field counts as absent.
pub(super) fn number<T: FromStr>(request: &Command, name: &str) -> Result<Option<T>, Refusal> {
    let invalid = |_| Refusal::bad_parameter(format_args!("the field {name} is invalid"));
    let text = request.fields.get(name).filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(invalid)).transpose()
}
