//! What each API can tell a client of its quotas, and the throttle time in every reply that has one.

use millrace_broker::api::Feedback;
use millrace_wire::kafka::key;

use super::call::Call;

pub(super) fn feedback(api_key: i16, version: i16) -> Feedback {
    match (api_key, version) {
        (key::CREATE_TOPICS, 6..) | (key::DELETE_TOPICS, 5..) | (key::CREATE_PARTITIONS, 3..) => {
            Feedback::PauseAndRefusal
        }
        _ => Feedback::Pause,
    }
}

/// Where `throttle_time_ms` begins in a body of `body_bytes`, if this version has it. For the APIs
/// that have it first, the start of the body is enough. Produce and Fetch write their own.
fn position(api_key: i16, version: i16, body_bytes: usize) -> Option<usize> {
    let first_since = match api_key {
        key::SASL_HANDSHAKE | key::SASL_AUTHENTICATE | key::WRITE_TXN_MARKERS => return None,
        // After the error code.
        key::OFFSET_DELETE => return Some(2),
        // It is last, but for an empty list of tagged fields.
        key::API_VERSIONS => match version {
            0 => return None,
            1 | 2 => return body_bytes.checked_sub(4),
            _ => return body_bytes.checked_sub(5),
        },
        key::METADATA | key::OFFSET_COMMIT | key::OFFSET_FETCH => 3,
        key::LIST_OFFSETS | key::JOIN_GROUP | key::CREATE_TOPICS | key::OFFSET_FOR_LEADER_EPOCH => {
            2
        }
        key::FIND_COORDINATOR
        | key::HEARTBEAT
        | key::LEAVE_GROUP
        | key::SYNC_GROUP
        | key::DESCRIBE_GROUPS
        | key::LIST_GROUPS
        | key::DELETE_TOPICS => 1,
        _ => 0,
    };
    (version >= first_since).then_some(0)
}

fn put(api_key: i16, version: i16, body: &mut [u8], throttle_ms: i32) {
    let field = position(api_key, version, body.len()).and_then(|at| body.get_mut(at..at + 4));
    if let Some(field) = field {
        field.copy_from_slice(&throttle_ms.to_be_bytes());
    }
}

impl Call {
    /// How long the connection will pause after this request. A client that waits as long finds it over.
    pub fn throttle_ms(&self) -> i32 {
        let nanoseconds = self.session.caller.throttle().as_nanos();
        (nanoseconds.div_ceil(1_000_000).try_into()).unwrap_or(i32::MAX)
    }

    /// Sets the throttle time in the encoded body of this request's reply.
    pub fn put_throttle(&self, body: &mut [u8]) {
        // A login is never held back.
        if !matches!(self.api.key, key::SASL_HANDSHAKE | key::SASL_AUTHENTICATE) {
            put(self.api.key, self.version, body, self.throttle_ms());
        }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::*;
    use kafka_protocol::protocol::{Decodable, Encodable, Request};
    use millrace_wire::kafka::Api;

    use super::put;

    /// `throttle` gives a response's throttle time, and sets it.
    fn compare<R: Request<Response: Default>>(throttle: fn(&mut R::Response) -> &mut i32) {
        for version in 0..=Api::find(R::KEY).unwrap().1.version_max {
            let (mut response, mut ours, mut theirs) = (R::Response::default(), vec![], vec![]);
            response.encode(&mut ours, version).unwrap();
            put(R::KEY, version, &mut ours, 0x0102_0304);
            *throttle(&mut response) = 0x0102_0304;
            // Some versions without the field refuse a value for it.
            match response.encode(&mut theirs, version) {
                Ok(()) => assert_eq!(ours, theirs, "API {} version {version}", R::KEY),
                Err(_) => {
                    let mut decoded = R::Response::decode(&mut &ours[..], version).unwrap();
                    assert_eq!(*throttle(&mut decoded), 0);
                }
            }
        }
    }

    #[test]
    fn the_throttle_time_is_put_where_each_version_of_each_reply_has_it() {
        macro_rules! compare_each {
            ($($request:ident)+) => { $(compare::<$request>(|it| &mut it.throttle_time_ms);)+ };
        }
        compare_each!(
            ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
            FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest
            SyncGroupRequest DescribeGroupsRequest ListGroupsRequest ApiVersionsRequest
            CreateTopicsRequest DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest
            OffsetForLeaderEpochRequest AddPartitionsToTxnRequest AddOffsetsToTxnRequest
            EndTxnRequest TxnOffsetCommitRequest DescribeAclsRequest CreateAclsRequest
            DeleteAclsRequest DescribeConfigsRequest AlterConfigsRequest DescribeLogDirsRequest
            CreatePartitionsRequest DeleteGroupsRequest IncrementalAlterConfigsRequest
            OffsetDeleteRequest DescribeClientQuotasRequest AlterClientQuotasRequest
            DescribeClusterRequest DescribeProducersRequest DescribeTransactionsRequest
            ListTransactionsRequest
        );
    }
}
