//! Decoding and encoding in steps give what the `kafka-protocol` crate gives in one call.

use std::fmt::Debug;

use bytes::{BufMut, Bytes};
use futures_lite::future::block_on;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;
use millrace_wire::kafka::{Api, Field, Kind, put_length};

use super::decode::{Form, decode};
use super::encode::Steps;
use super::gate::Refusable;

/// Appends a structure whose arrays at `wide_depth` are long.
fn put_structure(out: &mut Vec<u8>, fields: &[Field], form: Form, wide_depth: i32) {
    for field in fields.iter().filter(|field| field.is_in(form.version)) {
        put_value(out, field.kind, form, wide_depth);
    }
    if form.is_flexible {
        out.push(0);
    }
}

fn put_value(out: &mut Vec<u8>, kind: Kind, form: Form, wide_depth: i32) {
    let (length, filler) = (
        if wide_depth == 0 { 1100 } else { 2 },
        b'a' + (out.len() % 26) as u8,
    );
    match kind {
        Kind::Fixed(bytes) => out.put_bytes(filler, bytes),
        Kind::String if !form.is_flexible => out.extend([0, 3, filler, filler, filler]),
        Kind::String | Kind::Bytes => {
            put_length(out, form.is_flexible, 3);
            out.put_bytes(filler, 3);
        }
        Kind::Values(kind) => {
            put_length(out, form.is_flexible, length);
            (0..length).for_each(|_| put_value(out, *kind, form, wide_depth - 1));
        }
        Kind::Structs(fields) => {
            put_length(out, form.is_flexible, length);
            (0..length).for_each(|_| put_structure(out, fields, form, wide_depth - 1));
        }
    }
}

fn compare<R: Refusable + Debug + PartialEq>() {
    let (_, api) = Api::find(R::KEY).unwrap();
    for (version, wide_depth) in (0..=api.version_max).flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
        let (form, mut body) = (Form::new(api, version), Vec::new());
        put_structure(&mut body, api.fields, form, wide_depth);
        let body = Bytes::from(body);
        let whole = R::decode(&mut body.clone(), version).unwrap();
        let in_steps: R = block_on(decode(api, version, body)).unwrap();
        assert!(in_steps == whole, "{} {version}", api.name);

        let (response, mut expected, mut out) =
            (block_on(whole.refused(version, 1)), Vec::new(), Vec::new());
        response.encode(&mut expected, version).unwrap();
        let mut steps = Steps::start(response, &mut out, form).unwrap();
        while steps.write_more(&mut out).unwrap() {}
        assert!(out == expected, "{} {version}", api.name);
    }
}

#[test]
fn every_version_of_a_wide_request_and_of_its_refusal_comes_out_as_in_one_call() {
    macro_rules! compare_each {
        ($($request:ident)+) => { $(compare::<$request>();)+ };
    }
    compare_each!(
        DescribeClientQuotasRequest AlterClientQuotasRequest
        ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
        FindCoordinatorRequest JoinGroupRequest LeaveGroupRequest SyncGroupRequest
        DescribeGroupsRequest ListGroupsRequest CreateTopicsRequest DeleteTopicsRequest
        DeleteRecordsRequest OffsetForLeaderEpochRequest CreateAclsRequest DeleteAclsRequest
        DescribeConfigsRequest AlterConfigsRequest DescribeLogDirsRequest CreatePartitionsRequest
        DeleteGroupsRequest IncrementalAlterConfigsRequest OffsetDeleteRequest
        DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
        DescribeProducersRequest AddPartitionsToTxnRequest WriteTxnMarkersRequest
        TxnOffsetCommitRequest DescribeTransactionsRequest ListTransactionsRequest
    );
}
