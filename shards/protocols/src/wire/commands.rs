//! The one list of the commands that Wire v2 serves. Their ids are in [`Command`]. One that
//! sends its client to another node is also in `redirect`, in `call.rs`.

use std::rc::Rc;

use millrace_broker::api::{self, Access, Request as _};
use millrace_runtime::Permit;
use millrace_wire::v2::{Command, Request};

use super::call::{Call, Handled};
use super::{
    acls, backup, cluster, consume, events, fetch_records, find, group_admin, groups, halves,
    login, publish, queues, quotas, routes, stream, topics, transaction_admin, transactions, users,
};
use crate::connection::{PendingReply, Reply};

/// A request's payload, and what its handler may need of the connection.
pub(super) struct Input<'a> {
    pub payload: &'a [u8],
    /// The payload decoded, or empty if it is binary.
    pub request: &'a Request<'a>,
    pub permit: &'a Rc<Permit>,
    pub round_robin: &'a mut Option<u32>,
}

/// Each row has commands, the requests whose access they need, and their handler.
macro_rules! commands {
    (|$call:ident, $input:pat_param, $fields:ident|
     $($($command:ident)|+ [$($request:ident),*] => $handler:expr;)*) => {
        const SERVED: &[Command] = &[$($(Command::$command),+),*];

        pub(super) fn access(command: Command) -> &'static [Access] {
            match command {
                $($(Command::$command)|+ => const { &[$(api::$request::ACCESS),*] },)*
                _ => &[],
            }
        }

        pub(super) async fn serve($call: &Call, input: Input<'_>) -> Handled {
            let $fields = input.request.fields($call.command);
            let $input = input;
            match $call.command {
                $($(Command::$command)|+ => $handler,)*
                _ => Err($call.error("unknown_command")),
            }
        }
    };
}

commands! { |call, Input { payload, request, permit, round_robin }, fields|
    AUTH [] => login::authenticate(call, request, permit).await;
    HELP [] => help(call);
    EXIT [] => Ok(PendingReply::Barrier(Reply::close().ready()));

    PUBLISH | PUBLISH_RECORDS | SCHEDULE_RECORDS [Publish] => publish::serve(call, payload, request, permit, round_robin).await;
    CONSUME [StartPosition] => consume::consume(call, fields);
    STREAM [Subscribe] => stream::open(call, fields);
    BROWSE_MESSAGES [Fetch] => consume::browse(call, fields);
    FETCH_RECORDS [Fetch] => fetch_records::serve(call, payload, permit).await;
    CHECK_EPOCH [CheckEpoch] => consume::check_epoch(call, fields);
    FIND_RECORDS [FindRecords] => find::find(call, fields);

    CREATE [ChangeTopic] => topics::create(call, request);
    ALTER_TOPIC_CONFIG [ChangeTopic] => topics::alter_config(call, request);
    CREATE_TOPIC | ALTER_TOPIC [ChangeTopic] => topics::define(call, request);
    DELETE [ChangeTopic] => topics::delete(call, fields);
    TRUNCATE | TRUNCATE_INSTANCE [ChangeTopic] => topics::truncate(call, fields);
    LIST [ListTopicsAsReader] => topics::list(call);
    LIST_OFFSETS [FindTopicAsReader] => topics::list_offsets(call, fields);
    DESCRIBE [FindTopicAsReader] => topics::describe(call, fields);
    METADATA [FindTopicAsReader] => topics::metadata(call, fields);
    LOCATE_TOPIC [DescribeTopic] => topics::metadata(call, fields);
    DESCRIBE_TOPIC [DescribeTopic] => topics::describe_fully(call, fields);

    FIND_COORDINATOR [FindGroupCoordinator] => routes::find_coordinator(call, fields);
    REGISTER_GROUP [RegisterGroup] => groups::register(call, fields);
    JOIN_GROUP [JoinGroup] => groups::join(call, fields);
    SYNC_GROUP [SyncGroup] => groups::sync(call, fields);
    HEARTBEAT [Heartbeat] => groups::heartbeat(call, fields);
    LEAVE_GROUP [LeaveGroup] => groups::leave(call, fields);
    FETCH_OFFSET [FetchOffsets] => groups::fetch_offset(call, fields);
    COMMIT_OFFSET | BATCH_COMMIT [CommitOffsets] => groups::commit(call, request);
    LIST_GROUPS [ListGroups] => group_admin::list(call, fields);
    GROUP_STATUS [GetGroupStatus] => group_admin::status(call, fields);
    DESCRIBE_GROUP [DescribeGroup] => group_admin::describe(call, fields);
    SET_GROUP_FILTER [SetGroupFilter] => group_admin::set_filter(call, fields);
    RESET_GROUP [ResetGroup] => group_admin::reset(call, fields);
    DELETE_GROUP [DeleteGroup] => group_admin::delete(call, fields);

    POP [Pop] => queues::pop(call, fields);
    ACK | NACK | NACK_DELAYED | DEAD_LETTER | EXTEND [Settle] => queues::settle(call, fields).await;
    TXN_ACK [AckInTransaction] => queues::ack_in_transaction(call, fields);
    CONFIGURE_QUEUE [ConfigureQueue] => queues::configure(call, request);
    REDRIVE [Redrive] => queues::redrive(call, fields);

    INIT_PRODUCER_ID [InitTransactions] => transactions::init(call, fields);
    BEGIN_TXN [BeginTransaction] => transactions::begin(call, fields);
    TXN_PUBLISH [CheckTransaction, Publish] => transactions::publish(call, fields, permit).await;
    TXN_PUBLISH_RECORDS [CheckTransaction, Publish] => transactions::publish_records(call, payload, permit).await;
    SEND_OFFSETS_TO_TXN [StageOffsets] => transactions::send_offsets(call, fields);
    END_TXN [EndTransaction] => transactions::end(call, fields);
    TXN_STATUS [DescribeTransaction] => transactions::status(call, fields);
    LIST_TRANSACTIONS [ListTransactions] => transaction_admin::list(call, fields);
    DESCRIBE_TRANSACTION [DescribeTransaction] => transaction_admin::describe(call, fields);
    ABORT_TRANSACTION [AbortTransaction] => transaction_admin::describe(call, fields);

    RECALL [RecallTimer] => publish::recall(call, fields);
    PREPARE_HALF [PrepareHalf] => halves::prepare(call, request, permit).await;
    SETTLE_HALF [SettleHalf] => halves::settle(call, fields);
    POLL_CHECKS [PollChecks] => halves::poll_checks(call, fields);
    LIST_HALVES [ListHalves] => halves::list(call, fields);

    APPEND_STREAM [AppendEvent] => events::append::append(call, fields, permit).await;
    TXN_APPEND_STREAM [CheckTransaction, AppendEvent] => events::append::in_transaction(call, fields, permit).await;
    STREAM_VERSION [GetStreamVersion] => events::read::version(call, fields);
    READ_STREAM [GetStreamVersion] => events::read::stream(call, fields);
    READ_STREAM_HISTORY [GetStreamVersion] => events::read::history(call, fields);
    SAVE_SNAPSHOT [SaveSnapshot] => events::snapshots::save(call, fields, permit).await;
    READ_SNAPSHOT [GetStreamVersion] => events::snapshots::read(call, fields);
    AGGREGATE_REPLAY_PROOF [ProveReplay] => events::proofs::proof(call, fields);
    AGGREGATE_EVENT_RANGE_READ [ProveReplay] => events::proofs::range(call, fields);

    LIST_USERS [ListUsers] => users::list(call);
    CHANGE_USER [ChangeUser] => users::change(call, fields);
    SET_TOKEN [SetToken] => users::set_token(call, fields);
    SET_SIGNING_SECRET [ChangeUser] => users::set_signing_secret(call, fields);
    LIST_ACLS [ListUsers] => acls::list(call, fields);
    CHANGE_ACLS [AddAcls] => acls::change(call, fields);
    LIST_QUOTAS [ListQuotas] => quotas::list(call);
    CHANGE_QUOTAS [ChangeQuotas] => quotas::change(call, fields);
    BACKUP [BeginBackup] => backup::open(call);
    LIST_NODES [ListNodes] => cluster::list_nodes(call);
    LIST_CLUSTER [ListMembers] => cluster::list(call);
    CLUSTER_STATUS [ReportCluster] => cluster::status(call, fields);
    ELECT_LEADER [ElectLeader] => cluster::elect(call, fields);
    REASSIGN_PARTITION [ChangeCluster] => cluster::reassign(call, fields);
    CHANGE_CLUSTER [ChangeCluster] => cluster::change(call, fields);
}

fn help(call: &Call) -> Handled {
    let names = Vec::from_iter(SERVED.iter().map(Command::to_string));
    let reply = call.line(|line| _ = line.field("commands", names.join(",")));
    Ok(PendingReply::Query(reply.ready()))
}
