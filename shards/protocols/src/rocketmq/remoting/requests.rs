//! The requests that are served, and the handler of each.

use millrace_runtime::Task;

use super::call::Call;
use super::send_header::{SEND, SEND_BATCH, SEND_SHORT};
use crate::connection::Reply;

macro_rules! requests {
    ($($code:literal $name:literal => $module:ident::$handler:ident,)*) => {
        /// The code of each request, and its name in metrics.
        pub const REQUESTS: &[(i32, &str)] = &[
            (SEND_SHORT, "send_short"),
            (SEND, "send"),
            (SEND_BATCH, "send_batch"),
            $(($code, $name),)*
        ];

        /// The work of a request that is no send.
        pub(super) fn start(call: Call) -> Task<Reply> {
            match call.request.code {
                $($code => Box::pin(async move { call.finish(super::$module::$handler(&call).await) }),)*
                _ => unreachable!("the adapter serves sends, and refuses unknown requests"),
            }
        }
    };
}

requests! {
    // The name server.
    105 "get_route" => routes::route,
    106 "get_cluster" => routes::cluster,
    206 "list_topics" => routes::topics,

    // Producers.
    37 "end_transaction" => halves::end,
    370 "recall" => sends::recall,

    // Clients and their groups.
    34 "heartbeat" => members::heartbeat,
    35 "leave" => members::leave,
    38 "list_members" => members::list,
    46 "check_filter" => members::check_filter,
    203 "list_connections" => members::connections,
    324 "reply" => replies::reply,
    325 "reply_short" => replies::reply,

    // Pulls.
    11 "pull" => pulls::pull,
    361 "lite_pull" => pulls::pull,
    14 "get_commit" => offsets::committed,
    15 "commit" => offsets::commit,
    29 "search_offset" => offsets::at_time,
    30 "get_max_offset" => offsets::end,
    31 "get_min_offset" => offsets::earliest,
    32 "get_earliest_time" => offsets::earliest_time,
    36 "send_back" => retries::send_back,
    41 "lock" => locks::lock,
    42 "unlock" => locks::unlock,
    208 "get_consume_stats" => progress::describe,
    222 "reset_offsets" => progress::reset,

    // POP.
    400 "get_assignment" => assignments::query,
    401 "set_mode" => assignments::set_mode,
    200050 "pop" => pop::pop,
    200051 "ack" => pop::ack,
    200053 "change_invisible" => pop::change_invisible,

    // mqadmin.
    28 "get_broker_status" => admin::broker_status,
    17 "update_topic" => admin::update_topic,
    215 "delete_topic" => admin::delete_topic,
    216 "delete_route" => admin::delete_route,
    100 "put_value" => admin::order_config,
    101 "get_value" => admin::order_config,
    102 "delete_value" => admin::order_config,
    351 "get_topic_config" => admin::topic_config,
    202 "get_topic_status" => admin::topic_status,
    300 "list_topic_groups" => admin::topic_groups,
    200 "update_group" => admin::update_group,
    207 "delete_group" => admin::delete_group,
    12 "find_by_key" => lookups::by_key,
    33 "find_by_position" => lookups::by_position,
}
