//! Serves one stream as a gRPC call.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode};
use millrace_broker::api::{Caller, Routing};
use millrace_runtime::Task;
use millrace_wire::rocketmq::grpc::{RpcStatus, parse_timeout};

use super::call::{Answer, Call};
use super::client::Client;
use super::client_id::ClientId;
use super::methods::{self, Handler, METHODS, Single, UNKNOWN};
use super::status::Failure;
use super::stream::{self, GRPC};
use super::telemetry;
use crate::connection::http2::{Exchange, Incoming, Link, Outgoing, Service};
use crate::rocketmq::signatures::check_call;

/// A longer timeout is none. The SDKs give Telemetry decades.
const TIMEOUT_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
const TOO_LATE: Failure = Failure::Rpc(RpcStatus::DeadlineExceeded, "the deadline has passed");

pub struct GrpcService(Rc<Client>);

impl Service for GrpcService {
    const ROUTING: Routing = Routing::Forward;

    fn new(link: Rc<Link>) -> Self {
        Self(Rc::new(Client::new(link)))
    }

    fn serve(&self, exchange: Exchange) -> Task<()> {
        Box::pin(serve(self.0.clone(), exchange))
    }
}

/// HTTP's status for a request that is not gRPC.
fn check_head(head: &Parts) -> Result<(), StatusCode> {
    let kind = head.headers.get(CONTENT_TYPE).map(|it| it.as_bytes());
    match kind.and_then(|kind| kind.strip_prefix(GRPC.as_bytes())) {
        _ if head.method != Method::POST => Err(StatusCode::METHOD_NOT_ALLOWED),
        Some(b"" | b"+proto" | [b';', ..]) => Ok(()),
        _ => Err(StatusCode::UNSUPPORTED_MEDIA_TYPE),
    }
}

async fn serve(client: Rc<Client>, exchange: Exchange) {
    let Exchange {
        head,
        incoming,
        mut outgoing,
    } = exchange;
    let (counters, checked) = (client.counters(), check_head(&head));
    let found = methods::find(head.uri.path()).filter(|_| checked.is_ok());
    let method = found.unwrap_or(UNKNOWN);
    let count_failure = || {
        counters.failures[method].add(1);
        client.session().counters().failed_requests.add(1);
    };
    let count_cancelled = || _ = counters.cancelled[method].add(1);
    counters.calls[method].add(1);
    if let Err(status) = checked {
        count_failure();
        let mut head = Response::new(());
        *head.status_mut() = status;
        return outgoing.end_with_head(head);
    }
    let result = match found {
        Some(at) => {
            run(
                &client,
                &METHODS[at].1,
                head.headers,
                incoming,
                &mut outgoing,
            )
            .await
        }
        None => Err(Failure::Rpc(
            RpcStatus::Unimplemented,
            "no such method is served",
        )),
    };
    let answer = match result {
        Ok(answer) => answer,
        Err(Failure::Status(status)) => Answer::of(status),
        Err(Failure::Rpc(status, text)) => {
            match status {
                RpcStatus::DeadlineExceeded => count_cancelled(),
                _ => count_failure(),
            }
            return stream::end(outgoing, status, text);
        }
        Err(Failure::Cut) => return count_cancelled(),
        Err(Failure::NotStarted) => return outgoing.refuse(),
    };
    if answer.has_failed {
        count_failure();
    }
    let sent = async {
        stream::begin(&mut outgoing)?;
        outgoing.send(answer.bytes, answer.permit).await
    };
    if sent.await.is_err() {
        return count_cancelled();
    }
    stream::end(outgoing, RpcStatus::Ok, "");
    if let Some(leases) = answer.leases {
        client.renewals.add(leases);
    }
}

/// Runs a call until its answer, its deadline or its cancellation. A write that has reached its lane is
/// stored even so.
async fn run(
    client: &Rc<Client>,
    handler: &Handler,
    headers: HeaderMap,
    mut incoming: Incoming,
    outgoing: &mut Outgoing,
) -> Result<Answer, Failure> {
    let host = client.session().caller.host();
    let malformed = Failure::Rpc(RpcStatus::InvalidArgument, "grpc-timeout is malformed");
    let timeout = headers.get("grpc-timeout");
    let timeout = (timeout.map(|it| parse_timeout(it.as_bytes()).ok_or(malformed))).transpose()?;
    let timeout = timeout.filter(|timeout| *timeout <= TIMEOUT_MAX);
    let deadline = timeout.map(|timeout| host.now() + timeout);
    let too_late = async {
        match timeout {
            Some(Duration::ZERO) => {}
            Some(timeout) => host.sleep(timeout).await,
            None => pending().await,
        }
        Err(TOO_LATE)
    };
    let work = async {
        let Handler::Single(single) = handler else {
            let admitted = before_start(client, admit(client, &headers, &mut incoming));
            let caller = or(cut(outgoing), admitted).await?;
            let id = ClientId::of(&headers);
            // Boxed, or every call would carry room for it.
            return Box::pin(telemetry::serve(client, id, &caller, incoming, outgoing)).await;
        };
        let answered = answer(client, single, headers, deadline, incoming);
        or(cut(outgoing), answered).await
    };
    or(too_late, work).await
}

async fn cut<T>(outgoing: &mut Outgoing) -> Result<T, Failure> {
    Err(outgoing.cut().await.into())
}

/// Runs `work`, unless the broker stops first.
async fn before_start<T>(
    client: &Client,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let stopped = async {
        client.link.stopping().await;
        Err(Failure::NotStarted)
    };
    or(stopped, work).await
}

/// Waits for the call's turn, and checks its signature.
async fn admit(
    client: &Client,
    headers: &HeaderMap,
    incoming: &mut Incoming,
) -> Result<Caller, Failure> {
    let admitted = async {
        let _busy = client.link.busy();
        let turn = client.link.turn().await;
        let caller = check_call(client.session(), headers).await;
        turn.end().await?;
        client.renewals.note_call();
        Ok(caller?)
    };
    incoming.meanwhile(admitted).await?
}

async fn answer(
    client: &Rc<Client>,
    single: &Single,
    headers: HeaderMap,
    deadline: Option<Duration>,
    mut incoming: Incoming,
) -> Result<Answer, Failure> {
    let _busy = client.link.busy();
    let arrived = before_start(client, async {
        let caller = admit(client, &headers, &mut incoming).await?;
        let message = stream::read(&mut incoming, single.bytes_max, true).await?;
        Ok((caller, message))
    });
    let (caller, (request, permit)) = arrived.await?;
    drop(incoming);
    let mut held = client.link.hold(0);
    if !single.is_write {
        held.resize(permit.bytes());
        permit.resize(0);
    }
    let call = Call {
        client: client.clone(),
        caller,
        permit: Rc::new(permit),
        deadline,
        headers,
    };
    let mut answer = (single.answer)(&call, request).await?;
    answer.permit = answer.permit.or(call.caller.take_memory());
    Ok(answer)
}
