//! Kafka on a connection: frames in, and each handed to its API.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{ListNodes, Names, Request as _, Routing};
use millrace_runtime::{Permit, pace};
use millrace_wire::kafka::{Api, Header, LENGTH_BYTES, RELEASE, Request, key};

use super::call::{Body, Call, malformed};
use super::counters::Counters;
use super::text::text;
use super::{
    acls, cluster, configs, credentials, describe_configs, fetch, group_admin, groups, metadata,
    offsets, partitions, produce, quotas, sasl, throttle, topics, transactions,
};
use crate::connection::{Adapter, Frame, FrameRejection, PendingReply, Reply, Session, Violation};
use crate::guess::guess_protocol;

/// Kafka's own limit. The first bytes of every other protocol read as more.
const FRAME_BYTES_MAX: usize = 100 << 20;
/// For a request that carries no records.
const QUERY_BYTES_MAX: usize = 8 << 20;

/// A frame that is no larger has its lengths checked in one step.
const WALKED_BYTES_MAX: usize = 32 << 10;

/// One connection's Kafka state.
#[derive(Default)]
pub struct KafkaAdapter {
    /// When its first request came.
    connected: Option<Duration>,
    sasl: sasl::Sasl,
}

/// Requests that change topics or ACLs, delete records or end a transaction are barriers, so that
/// what follows sees the change.
fn dispatch(call: Call, body: Body) -> Result<PendingReply, Violation> {
    Ok(match call.api.key {
        key::API_VERSIONS => call.query(body, cluster::api_versions),
        key::METADATA => call.query_framed(body, metadata::metadata),
        key::DESCRIBE_CLUSTER => call.query(body, cluster::describe),
        key::FIND_COORDINATOR => call.query_framed(body, cluster::find_coordinator),
        key::INIT_PRODUCER_ID => call.query(body, transactions::init_producer_id),
        key::LIST_OFFSETS => call.query(body, partitions::list_offsets),
        key::OFFSET_FOR_LEADER_EPOCH => call.query(body, partitions::epoch_ends),
        key::DELETE_RECORDS => call.barrier(body, partitions::delete_records),
        key::DESCRIBE_LOG_DIRS => call.query(body, partitions::log_dirs),
        key::DESCRIBE_PRODUCERS => call.query_framed(body, partitions::producers),
        key::CREATE_TOPICS => PendingReply::Barrier(call.start(body, topics::create)),
        key::DELETE_TOPICS => call.barrier(body, topics::delete),
        key::CREATE_PARTITIONS => call.barrier(body, topics::create_partitions),
        key::DESCRIBE_CONFIGS => call.query_framed(body, describe_configs::describe),
        key::ALTER_CONFIGS => call.barrier(body, configs::replace),
        key::INCREMENTAL_ALTER_CONFIGS => call.barrier(body, configs::alter_incrementally),
        key::JOIN_GROUP => call.parked(body, groups::join),
        key::SYNC_GROUP => call.parked(body, groups::sync),
        key::HEARTBEAT => call.query(body, groups::heartbeat),
        key::LEAVE_GROUP => call.query(body, groups::leave),
        key::OFFSET_COMMIT => call.query(body, offsets::commit),
        key::OFFSET_FETCH => call.query_framed(body, offsets::fetch),
        key::OFFSET_DELETE => call.query(body, offsets::delete),
        key::LIST_GROUPS => call.query(body, group_admin::list),
        key::DESCRIBE_GROUPS => call.query_framed(body, group_admin::describe),
        key::DELETE_GROUPS => call.query(body, group_admin::delete),
        key::ADD_PARTITIONS_TO_TXN => call.query(body, transactions::add_partitions),
        key::ADD_OFFSETS_TO_TXN => call.query(body, transactions::add_offsets),
        key::TXN_OFFSET_COMMIT => call.query(body, transactions::commit_offsets),
        key::END_TXN => PendingReply::Barrier(call.start(body, transactions::end)),
        key::WRITE_TXN_MARKERS => call.query(body, transactions::write_markers),
        key::DESCRIBE_TRANSACTIONS => call.query_framed(body, transactions::describe),
        key::LIST_TRANSACTIONS => call.query(body, transactions::list),
        key::DESCRIBE_ACLS => call.query(body, acls::describe),
        key::CREATE_ACLS => call.barrier(body, acls::create),
        key::DELETE_ACLS => call.barrier(body, acls::delete),
        key::DESCRIBE_CLIENT_QUOTAS => call.query_framed(body, quotas::describe),
        key::ALTER_CLIENT_QUOTAS => call.barrier(body, quotas::alter),
        key::DESCRIBE_USER_SCRAM_CREDENTIALS => call.query(body, credentials::describe),
        key::ALTER_USER_SCRAM_CREDENTIALS => call.barrier(body, credentials::alter),
        key => return Err(unserved(key, call.version)),
    })
}

fn unserved(key: i16, version: i16) -> Violation {
    let name = ApiKey::try_from(key).map_or("unknown".into(), |name| format!("{name:?}"));
    let served = match Api::find(key) {
        Some((_, api)) => format!("0 to {}, as in Kafka {RELEASE}", api.version_max),
        None => "none".into(),
    };
    Violation(format!(
        "refused Kafka API key {key} ({name}) version {version}; versions served: {served}"
    ))
}

fn header(frame: &[u8]) -> Header {
    Header::decode(frame.first_chunk().expect("the frame was measured"))
}

impl Adapter for KafkaAdapter {
    const ROUTING: Routing = Routing::Redirect;

    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation> {
        let Some(start) = unread.first_chunk() else {
            return Ok(None);
        };
        let bytes = LENGTH_BYTES + u32::from_be_bytes(*start) as usize;
        if self.sasl.expects_bare_frame() {
            let expanded_bytes = 0;
            return Ok(Some(Frame {
                bytes,
                expanded_bytes,
            }));
        }
        if !(Header::BYTES..=FRAME_BYTES_MAX).contains(&bytes) {
            return Err(Violation(match self.connected.is_some() || start[0] == 0 {
                true => format!("a Kafka frame cannot have {bytes} bytes"),
                false => format!("the client speaks {}, not Kafka", guess_protocol(start)),
            }));
        }
        let Some(Header { key, .. }) = unread.first_chunk().map(Header::decode) else {
            return Ok(None);
        };
        if key != key::PRODUCE && bytes > QUERY_BYTES_MAX {
            return Err(Violation(format!(
                "a request with Kafka API key {key} has {bytes} bytes; the limit is {QUERY_BYTES_MAX}"
            )));
        }
        Ok(Some(Frame {
            bytes,
            expanded_bytes: 0,
        }))
    }

    fn is_handshake_done(&self) -> bool {
        true
    }

    fn refuse(&self, unread: &[u8], why: FrameRejection) -> Result<Reply, Violation> {
        let FrameRejection::TooLarge(key, bytes_max) = why else {
            return Err(Violation("a frame over 8 KiB came before the login".into()));
        };
        let reply = (!self.sasl.expects_bare_frame()).then(|| produce::refuse_unread(unread));
        reply.flatten().ok_or_else(|| {
            Violation(format!(
                "a Kafka frame exceeds {bytes_max} bytes; send less at once or raise {key}"
            ))
        })
    }

    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> Result<PendingReply, Violation> {
        let ready = |reply: Reply| PendingReply::Barrier(reply.ready());
        if self.sasl.expects_bare_frame() {
            let message = &frame[LENGTH_BYTES..];
            return Ok(ready(
                Box::pin(self.sasl.serve_bare(session, message, permit)).await,
            ));
        }
        let Header {
            key,
            version,
            correlation_id,
        } = header(frame);
        let (position, api) = Api::find(key).ok_or_else(|| unserved(key, version))?;
        let connected = *(self.connected).get_or_insert_with(|| session.caller.host().now());
        session.counters().of::<Counters>().requests[position].add(1);
        tracing::debug!(peer = %session.peer, api = api.name, version, id = correlation_id, "request");
        let mut call = Call {
            session: session.clone(),
            api,
            version,
            correlation_id,
            client_id: StrBytes::default(),
            connected,
        };
        if !api.has(version) {
            return match key {
                key::API_VERSIONS => Ok(cluster::refuse_api_versions(call)),
                _ => Err(unserved(key, version)),
            };
        }
        let malformed = |cause| malformed(api, version, cause);
        let request = match frame.len() {
            ..=WALKED_BYTES_MAX => Request::parse(api, version, frame),
            _ => Box::pin(Request::parse_in_steps(api, version, frame, pace)).await,
        };
        let request = request.map_err(malformed)?;
        (session.caller).begin_request(request.client_id, throttle::feedback(key, version));
        // Closing sends every client to another node, which no error code would.
        if key != key::API_VERSIONS && session.caller.wait_for_rights().await.is_err() {
            return Ok(ready(Reply::close()));
        }
        if matches!(key, key::SASL_HANDSHAKE | key::SASL_AUTHENTICATE) {
            // Boxed, or every connection would carry room for it.
            return Box::pin(self.sasl.serve(&call, request.body, permit))
                .await
                .map(ready);
        }
        if session.refuses_for_expiry() {
            return Ok(ready(Reply::close()));
        }
        if key != key::API_VERSIONS
            && session
                .caller
                .check(ListNodes::ACCESS, Names::default)
                .is_err()
        {
            let why = session.why_nameless().map(|why| format!(", and {why}"));
            let (name, why) = (api.name, why.unwrap_or_default());
            return Err(Violation(format!("{name} came without a SASL login{why}")));
        }
        if key == key::PRODUCE {
            return (produce::serve(call, request, permit).await).map_err(malformed);
        }
        if key == key::FETCH {
            return Ok(fetch::serve(call, request.body, permit).await);
        }
        call.client_id = text(String::from_utf8_lossy(request.client_id));
        dispatch(call, Body::copy(&request, permit).await)
    }
}
