//! The Wire v2 adapter: it decodes each request, calls what every protocol shares, and encodes the
//! reply. No rule lives here.

mod backup;
mod cluster;
mod consume;
mod continuations;
mod epochs;
mod errors;
mod escape;
mod event_errors;
mod events;
mod find;
mod gate;
mod group_admin;
mod groups;
mod halves;
mod origin;
mod publish;
mod queues;
mod routes;
mod stream;
mod timers;
mod topics;
mod transaction_admin;
mod transactions;
mod users;

use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::api::Routing;
use millrace_broker::api::limits::RECORD_KEY;
use millrace_model::compression::{Codec, Decompressor};
use millrace_runtime::{Permit, Task};
use millrace_state::cluster::Address;
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, MAGIC, Status};
use millrace_wire::v2::{Command, OkWriter, Outcome, Request, TypedError, cbv2, negotiation};

use crate::connection::{
    Adapter, Frame, Reply, Session, Step, Then, Unread, Violation, guess_protocol,
};
use errors::Refusal;

pub use continuations::Continuations;

/// What HELP lists: the commands that this broker carries out.
const SERVED: &[Command] = &[
    Command::AUTH,
    Command::CREATE,
    Command::ALTER_TOPIC_CONFIG,
    Command::DELETE,
    Command::TRUNCATE,
    Command::TRUNCATE_INSTANCE,
    Command::LIST,
    Command::LIST_OFFSETS,
    Command::DESCRIBE,
    Command::METADATA,
    Command::FIND_COORDINATOR,
    Command::PUBLISH,
    Command::CONSUME,
    Command::STREAM,
    Command::BROWSE_MESSAGES,
    Command::REGISTER_GROUP,
    Command::JOIN_GROUP,
    Command::SYNC_GROUP,
    Command::HEARTBEAT,
    Command::LEAVE_GROUP,
    Command::FETCH_OFFSET,
    Command::COMMIT_OFFSET,
    Command::BATCH_COMMIT,
    Command::LIST_GROUPS,
    Command::GROUP_STATUS,
    Command::APPEND_STREAM,
    Command::TXN_APPEND_STREAM,
    Command::READ_STREAM,
    Command::READ_STREAM_HISTORY,
    Command::STREAM_VERSION,
    Command::SAVE_SNAPSHOT,
    Command::READ_SNAPSHOT,
    Command::AGGREGATE_REPLAY_PROOF,
    Command::AGGREGATE_EVENT_RANGE_READ,
    Command::FIND_RECORDS,
    Command::LIST_CLUSTER,
    Command::CLUSTER_STATUS,
    Command::ELECT_LEADER,
    Command::REASSIGN_PARTITION,
    Command::HELP,
    Command::EXIT,
    Command::PUBLISH_RECORDS,
    Command::FETCH_RECORDS,
    Command::CHECK_EPOCH,
    Command::CREATE_TOPIC,
    Command::ALTER_TOPIC,
    Command::DESCRIBE_TOPIC,
    Command::DESCRIBE_GROUP,
    Command::RESET_GROUP,
    Command::SET_GROUP_FILTER,
    Command::DELETE_GROUP,
    Command::LIST_NODES,
    Command::CHANGE_CLUSTER,
    Command::POP,
    Command::ACK,
    Command::NACK,
    Command::EXTEND,
    Command::CONFIGURE_QUEUE,
    Command::REDRIVE,
    Command::TXN_ACK,
    Command::INIT_PRODUCER_ID,
    Command::BEGIN_TXN,
    Command::TXN_PUBLISH,
    Command::SEND_OFFSETS_TO_TXN,
    Command::END_TXN,
    Command::TXN_STATUS,
    Command::TXN_PUBLISH_RECORDS,
    Command::LIST_TRANSACTIONS,
    Command::DESCRIBE_TRANSACTION,
    Command::ABORT_TRANSACTION,
    Command::SCHEDULE_RECORDS,
    Command::RECALL,
    Command::PREPARE_HALF,
    Command::SETTLE_HALF,
    Command::POLL_CHECKS,
    Command::LIST_HALVES,
    Command::LOCATE_TOPIC,
    Command::LIST_USERS,
    Command::CHANGE_USER,
    Command::SET_TOKEN,
    Command::BACKUP,
];

/// One connection's Wire v2 state.
pub struct WireAdapter {
    advertised: Arc<Address>,
    /// `None` until the handshake.
    codec: Option<Codec>,
    /// Spreads the records for which the broker picks the partition.
    rotation: Option<u32>,
}

/// One request: who asked, and how to frame its replies.
#[derive(Clone)]
struct Call {
    session: Rc<Session>,
    command: Command,
    request_id: u64,
    codec: Codec,
}

impl Call {
    /// Appends a frame whose payload `payload` appends.
    fn frame(&self, out: &mut Vec<u8>, status: Status, payload: impl FnOnce(&mut Vec<u8>)) {
        let start = frame::begin(out);
        payload(out);
        self.finish(out, start, status);
    }

    fn finish(&self, out: &mut Vec<u8>, start: usize, status: Status) {
        let envelope = Envelope::reply(self.command, self.request_id, status);
        if let Err(error) = frame::finish(out, start, envelope, self.codec) {
            let refusal = TypedError::new("command_failed").with_reason(error);
            self.frame(out, Status::Error, |out| refusal.encode(out));
        }
    }

    fn ok(&self, payload: impl FnOnce(&mut Vec<u8>)) -> Reply {
        let mut out = Vec::with_capacity(256);
        self.frame(&mut out, Status::Ok, payload);
        out.into()
    }

    fn line(&self, fields: impl FnOnce(&mut OkWriter<'_>)) -> Reply {
        self.ok(|out| fields(&mut OkWriter::new(out)))
    }

    fn json(&self, value: &serde_json::Value) -> Reply {
        self.ok(|out| out.extend_from_slice(value.to_string().as_bytes()))
    }

    fn refuse(&self, refusal: impl Into<Refusal>) -> Reply {
        let error = self.typed(refusal);
        self.session.counters().failed_requests.add(1);
        if error.code == "record_too_large" && self.command != Command::BROWSE_MESSAGES {
            self.session.caller.note_limit(RECORD_KEY);
        }
        tracing::debug!(peer = %self.session.peer, command = %self.command, %error, "refused");
        let mut out = Vec::new();
        self.frame(&mut out, Status::Error, |out| error.encode(out));
        out.into()
    }

    fn error(&self, code: &str) -> Refusal {
        TypedError::new(code).with("command", self.command).into()
    }

    /// The reply that `work` gives, or its refusal.
    fn run<F: Future<Output = Result<Reply, Refusal>> + 'static>(
        &self,
        work: impl FnOnce(Self) -> F,
    ) -> Task<Reply> {
        let (call, work) = (self.clone(), work(self.clone()));
        Box::pin(async move { work.await.unwrap_or_else(|refusal| call.refuse(refusal)) })
    }
}

fn ready(reply: Reply) -> Task<Reply> {
    Box::pin(std::future::ready(reply))
}

impl WireAdapter {
    pub fn new(advertised: Arc<Address>) -> Self {
        Self {
            advertised,
            codec: None,
            rotation: None,
        }
    }

    fn header(&self, unread: &[u8]) -> Result<Option<FrameHeader>, Violation> {
        if let Some(start) = unread.first_chunk::<4>().filter(|start| **start != MAGIC) {
            return Err(Violation(match self.codec {
                None => format!("the client speaks {}, not Wire v2", guess_protocol(start)),
                Some(_) => "a frame does not start with Wire v2's magic".into(),
            }));
        }
        let decode = |bytes| FrameHeader::decode_from_client(bytes, self.codec);
        Ok(unread.first_chunk().map(decode).transpose()?)
    }

    fn dispatch(&mut self, call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
        let fields = request.fields(call.command);
        match call.command {
            Command::CONSUME => consume::consume(call, fields),
            Command::BROWSE_MESSAGES => consume::browse(call, fields),
            Command::CHECK_EPOCH => epochs::check(call, fields),
            Command::FIND_RECORDS => find::find(call, fields),
            Command::STREAM => stream::open(call, fields),
            Command::CREATE => topics::create(call, request),
            Command::ALTER_TOPIC_CONFIG => topics::alter_config(call, request),
            Command::CREATE_TOPIC | Command::ALTER_TOPIC => topics::define(call, request),
            Command::DELETE => topics::delete(call, fields),
            Command::TRUNCATE | Command::TRUNCATE_INSTANCE => topics::truncate(call, fields),
            Command::LIST => Ok(topics::list(call)),
            Command::LIST_OFFSETS => topics::list_offsets(call, fields),
            Command::DESCRIBE => topics::describe(call, fields, &self.advertised),
            Command::DESCRIBE_TOPIC => topics::describe_fully(call, fields),
            Command::METADATA | Command::LOCATE_TOPIC => {
                topics::metadata(call, fields, &self.advertised)
            }
            Command::FIND_COORDINATOR => routes::find_coordinator(call, fields),
            Command::REGISTER_GROUP => groups::register(call, fields),
            Command::JOIN_GROUP => groups::join(call, fields),
            Command::SYNC_GROUP => groups::sync(call, fields),
            Command::HEARTBEAT => groups::heartbeat(call, fields),
            Command::LEAVE_GROUP => groups::leave(call, fields),
            Command::FETCH_OFFSET => groups::fetch_offset(call, fields),
            Command::COMMIT_OFFSET | Command::BATCH_COMMIT => groups::commit(call, request),
            Command::LIST_GROUPS => group_admin::list(call, fields),
            Command::GROUP_STATUS => group_admin::status(call, fields),
            Command::DESCRIBE_GROUP => group_admin::describe(call, fields),
            Command::SET_GROUP_FILTER => group_admin::set_filter(call, fields),
            Command::RESET_GROUP => group_admin::reset(call, fields),
            Command::DELETE_GROUP => group_admin::delete(call, fields),
            Command::POP => queues::pop(call, fields),

            Command::CONFIGURE_QUEUE => queues::configure(call, request),
            Command::TXN_ACK => queues::ack_in_transaction(call, fields),
            Command::REDRIVE => queues::redrive(call, fields),
            Command::INIT_PRODUCER_ID => transactions::init(call, fields),
            Command::BEGIN_TXN => transactions::begin(call, fields),
            Command::SEND_OFFSETS_TO_TXN => transactions::send_offsets(call, fields),
            Command::END_TXN => transactions::end(call, fields),
            Command::TXN_STATUS => transactions::status(call, fields),
            Command::LIST_TRANSACTIONS => transaction_admin::list(call, fields),
            Command::DESCRIBE_TRANSACTION | Command::ABORT_TRANSACTION => {
                transaction_admin::describe(call, fields)
            }
            Command::RECALL => timers::recall(call, fields),
            Command::SETTLE_HALF => halves::settle(call, fields),
            Command::POLL_CHECKS => halves::poll_checks(call, fields),
            Command::LIST_HALVES => halves::list(call, fields),
            Command::HELP => {
                let names: Vec<String> = SERVED.iter().map(Command::to_string).collect();
                let reply = call.line(|line| _ = line.field("commands", names.join(",")));
                Ok(Step::Query(ready(reply)))
            }
            Command::EXIT => Ok(Step::Barrier(ready(Reply {
                then: Then::Close,
                ..Reply::default()
            }))),
            Command::LIST_USERS => Ok(users::list(call)),
            Command::CHANGE_USER => users::change(call, fields),
            Command::SET_TOKEN => users::set_token(call, fields),
            Command::BACKUP => Ok(backup::open(call)),
            Command::LIST_NODES => Ok(cluster::list_nodes(call)),
            Command::LIST_CLUSTER
            | Command::CLUSTER_STATUS
            | Command::ELECT_LEADER
            | Command::REASSIGN_PARTITION
            | Command::CHANGE_CLUSTER => cluster::serve(call, fields),
            _ => Err(call.error("unknown_command")),
        }
    }
}

impl Adapter for WireAdapter {
    const ROUTING: Routing = Routing::Redirect;

    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation> {
        let Some(header) = self.header(unread)? else {
            return Ok(None);
        };
        if self.codec.is_none() && header.encoded_len > negotiation::OFFER_BYTES_MAX {
            return Err(Violation("the handshake is too long".into()));
        }
        Ok(Some(Frame {
            bytes: HEADER_BYTES + header.encoded_len,
            expanded_bytes: match header.codec {
                Codec::None => 0,
                _ => header.decoded_len,
            },
        }))
    }

    fn has_greeted(&self) -> bool {
        self.codec.is_some()
    }

    fn refuse(&self, unread: &[u8], why: Unread) -> Result<Reply, Violation> {
        let header = self.header(unread)?.expect("the frame was measured");
        if publish::expects_no_reply(&header, &unread[HEADER_BYTES..]) {
            return Ok(Reply::default());
        }
        let error = match why {
            Unread::TooLarge(key, bytes_max) => TypedError::new("request_too_large")
                .with("maximum", bytes_max)
                .with_reason(format!("the frame is too large; split it or raise {key}")),
            Unread::Anonymous => TypedError::new("authentication_required")
                .with("command", header.command)
                .with_reason("a frame over 8 KiB needs an earlier AUTH"),
        };
        let error = error.with_outcome(Outcome::NotAccepted);
        let mut out = Vec::new();
        let envelope = header.reply(Status::Error);
        frame::write(&mut out, envelope, header.codec, |out| error.encode(out))?;
        Ok(out.into())
    }

    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> Result<Step, Violation> {
        let header = self.header(frame)?.expect("the frame was measured");
        let mut payload = &frame[HEADER_BYTES..];
        header.verify(payload)?;
        let expanded;
        if header.codec != Codec::None {
            let start = || Decompressor::exact(header.codec, payload, header.decoded_len);
            expanded = session.caller.inflater().inflate(start).await?;
            payload = &expanded;
        }
        let call = Call {
            session: session.clone(),
            command: header.command,
            request_id: header.request_id,
            codec: header.codec,
        };
        tracing::debug!(peer = %session.peer, command = %call.command, id = call.request_id, "request");

        let mut request = match is_crq2(call.command, payload) {
            true => Some(Request::decode(payload)?),
            false => None,
        };
        let admitted = match call.command {
            command if command.is_internal() => Err(call.error("internal_command_unauthorized")),
            _ => gate::admit(&call, request.as_mut(), permit).await,
        };
        let (request, needs) = (request.as_ref(), *admitted.as_ref().unwrap_or(&&[][..]));
        let admitted = admitted.map(drop);
        let step = match (call.command, request, admitted) {
            (
                Command::PUBLISH | Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS,
                _,
                admitted,
            ) => {
                let asked = (payload, request);
                return Ok(publish::serve(call, asked, admitted, permit, &mut self.rotation).await);
            }
            (.., Err(refusal)) => Err(refusal),
            (Command::NEGOTIATE, ..) => {
                let codec = negotiation::decode_offer(payload)?[0];
                self.codec = Some(codec);
                Ok(Step::Write(ready(
                    call.ok(|out| negotiation::encode_choice(out, codec)),
                )))
            }
            (Command::FETCH_RECORDS, ..) => consume::fetch_records(&call, payload),
            (Command::TXN_PUBLISH_RECORDS, ..) => {
                transactions::publish_records(&call, payload, permit).await
            }
            (_, None, _) => Err(call.error("unknown_command")),
            (Command::AUTH, Some(request), _) => gate::authenticate(&call, request, permit).await,
            (Command::ACK | Command::NACK | Command::EXTEND, Some(request), _) => {
                queues::settle(&call, request.fields(call.command)).await
            }
            (Command::PREPARE_HALF, Some(request), _) => {
                halves::prepare(&call, request, permit).await
            }
            (Command::TXN_PUBLISH, Some(request), _) => {
                transactions::publish(&call, request.fields(call.command), permit).await
            }
            (command, Some(request), _) if events::is_command(command) => {
                events::serve(&call, request, permit).await
            }
            (_, Some(request), _) => self.dispatch(&call, request),
        };
        Ok(match step {
            Ok(step) => gate::check_again(call, needs, step),
            Err(refusal) => Step::Write(ready(call.refuse(refusal))),
        })
    }
}

/// Whether the payload is one that we read as CRQ2.
fn is_crq2(command: Command, payload: &[u8]) -> bool {
    match command {
        Command::PUBLISH => !cbv2::has_magic(payload),
        Command::NEGOTIATE
        | Command::PUBLISH_RECORDS
        | Command::SCHEDULE_RECORDS
        | Command::TXN_PUBLISH_RECORDS
        | Command::FETCH_RECORDS => false,
        _ => command.name().is_some() && !command.is_internal(),
    }
}
