//! Decoding a large request an element at a time.
//!
//! The `kafka-protocol` crate decodes a whole structure in one call. So it is given each large
//! structure with its lists left empty, and then their elements one by one.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, StrBytes};
use millrace_runtime::pace;
use millrace_wire::kafka::{Api, Field, Kind, Reader, Walk, put_length};

/// A structure or a list that is no larger is decoded in one call.
const WHOLE_BYTES_MAX: usize = 4 << 10;

type Decoded<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A version of an API.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub version: i16,
    pub is_flexible: bool,
}

impl Form {
    pub fn new(api: &Api, version: i16) -> Self {
        let is_flexible = api.is_flexible(version);
        Self {
            version,
            is_flexible,
        }
    }
}

/// Decodes a body whose lengths have been checked.
pub(super) async fn decode<R: Parent + Decodable>(
    api: &Api,
    version: i16,
    mut body: Bytes,
) -> Decoded<R> {
    if body.len() <= WHOLE_BYTES_MAX {
        return Ok(R::decode(&mut body, version)?);
    }
    let form = Form::new(api, version);
    // Boxed, or every request would carry room for these.
    let (mut shell, lists) = Box::pin(take_lists(&body, api.fields, form)).await?;
    let mut request = R::decode(&mut shell, version)?;
    Box::pin(fill(&mut request, lists, form)).await?;
    Ok(request)
}

/// An array of structures or of strings, from its next element on. Numbers are quick to decode.
pub(super) struct List {
    /// Among its structure's lists, of all versions.
    position: usize,
    /// Empty for strings.
    fields: &'static [Field],
    length: usize,
    bytes: Bytes,
    form: Form,
}

/// The fields of the elements, if `field` is a list.
fn element_fields(field: &Field) -> Option<&'static [Field]> {
    match field.kind {
        Kind::Structs(fields) => Some(fields),
        Kind::Values(Kind::String) => Some(&[]),
        _ => None,
    }
}

/// Parts a structure into its large lists and all the rest.
async fn take_lists(
    structure: &Bytes,
    fields: &[Field],
    form: Form,
) -> Decoded<(Bytes, Vec<List>)> {
    let (mut shell, mut lists) = (Vec::new(), Vec::new());
    let (mut rest, mut position) = (&structure[..], 0);
    for field in fields {
        if field.is_in(form.version) {
            let walk = Walk::value(
                Reader::new(rest, form.is_flexible),
                form.version,
                field.kind,
            )?;
            let value;
            (value, rest) = rest.split_at(walk.finish(pace).await?.bytes);
            match element_fields(field).filter(|_| value.len() > WHOLE_BYTES_MAX) {
                Some(fields) => {
                    let mut reader = Reader::new(value, form.is_flexible);
                    let (length, bytes) = (reader.array()?, structure.slice_ref(reader.rest()));
                    lists.push(List {
                        position,
                        fields,
                        length,
                        bytes,
                        form,
                    });
                    put_length(&mut shell, form.is_flexible, 0);
                }
                None => shell.extend_from_slice(value),
            }
        }
        position += usize::from(element_fields(field).is_some());
    }
    shell.extend_from_slice(rest);
    Ok((shell.into(), lists))
}

async fn fill(parent: &mut dyn Parent, lists: Vec<List>, form: Form) -> Decoded<()> {
    for mut list in lists {
        let has_lists = list.fields.iter().any(|it| element_fields(it).is_some());
        for _ in 0..list.length {
            pace().await;
            let mut bytes = 0;
            if has_lists {
                let reader = Reader::new(&list.bytes, form.is_flexible);
                let walk = Walk::structure(reader, form.version, list.fields);
                bytes = walk.finish(pace).await?.bytes;
            }
            if bytes <= WHOLE_BYTES_MAX {
                parent.push(&mut list)?;
                continue;
            }
            let (shell, inner) = take_lists(&list.bytes.split_to(bytes), list.fields, form).await?;
            let child = parent.push(&mut List {
                bytes: shell,
                ..list
            })?;
            Box::pin(fill(child.ok_or(UNLISTED)?, inner, form)).await?;
        }
    }
    Ok(())
}

const UNLISTED: &str = "one of its lists is not known";

/// A structure whose lists can be filled in after it was decoded.
pub(super) trait Parent {
    /// Decodes the next element of `list` into its place, and returns it if it has lists itself.
    fn push(&mut self, list: &mut List) -> Decoded<Option<&mut dyn Parent>>;
}

/// A list's field, which may allow null.
trait Items<T> {
    fn items(&mut self) -> &mut Vec<T>;
}

impl<T> Items<T> for Vec<T> {
    fn items(&mut self) -> &mut Vec<T> {
        self
    }
}

impl<T> Items<T> for Option<Vec<T>> {
    fn items(&mut self) -> &mut Vec<T> {
        self.get_or_insert_default()
    }
}

fn append<T>(items: &mut Vec<T>, list: &List, item: T) {
    items.reserve_exact(list.length.saturating_sub(items.len()));
    items.push(item);
}

fn leaves<'a, T: Decodable>(
    items: &'a mut Vec<T>,
    list: &mut List,
) -> Decoded<Option<&'a mut dyn Parent>> {
    let item = T::decode(&mut list.bytes, list.form.version)?;
    append(items, list, item);
    Ok(None)
}

fn parents<'a, T: Decodable + Parent>(
    items: &'a mut Vec<T>,
    list: &mut List,
) -> Decoded<Option<&'a mut dyn Parent>> {
    leaves(items, list)?;
    Ok(items.last_mut().map(|item| item as _))
}

fn strings<'a, T: From<StrBytes>>(
    items: &'a mut Vec<T>,
    list: &mut List,
) -> Decoded<Option<&'a mut dyn Parent>> {
    let mut reader = Reader::new(&list.bytes, list.form.is_flexible);
    let length = reader.string()?.ok_or("a string in a list is null")?.len();
    let end = list.bytes.len() - reader.rest().len();
    let string = list.bytes.split_to(end).slice(end - length..);
    append(items, list, StrBytes::from_utf8(string)?.into());
    Ok(None)
}

/// Each row is a structure, and its lists in the order of [`Api::fields`].
macro_rules! lists {
    ($($type:ty: $($kind:ident($field:ident)),*;)*) => {$(
        #[allow(unused_mut, unused_variables, reason = "some requests have no list")]
        impl Parent for $type {
            fn push(&mut self, list: &mut List) -> Decoded<Option<&mut dyn Parent>> {
                let mut positions = 0..;
                $(if positions.next() == Some(list.position) {
                    return $kind(self.$field.items(), list);
                })*
                Err(UNLISTED.into())
            }
        }
    )*};
}

lists! {
    AddOffsetsToTxnRequest: ;
    AddPartitionsToTxnRequest: leaves(v3_and_below_topics);
    AlterClientQuotasRequest: parents(entries);
    alter_client_quotas_request::EntryData: leaves(entity), leaves(ops);
    AlterConfigsRequest: parents(resources);
    alter_configs_request::AlterConfigsResource: leaves(configs);
    AlterUserScramCredentialsRequest: leaves(deletions), leaves(upsertions);
    ApiVersionsRequest: ;
    CreateAclsRequest: leaves(creations);
    CreatePartitionsRequest: parents(topics);
    create_partitions_request::CreatePartitionsTopic: leaves(assignments);
    CreateTopicsRequest: parents(topics);
    create_topics_request::CreatableTopic: leaves(assignments), leaves(configs);
    DeleteAclsRequest: leaves(filters);
    DeleteGroupsRequest: strings(groups_names);
    DeleteRecordsRequest: parents(topics);
    delete_records_request::DeleteRecordsTopic: leaves(partitions);
    DeleteTopicsRequest: leaves(topics), strings(topic_names);
    DescribeAclsRequest: ;
    DescribeClientQuotasRequest: leaves(components);
    DescribeClusterRequest: ;
    DescribeConfigsRequest: parents(resources);
    describe_configs_request::DescribeConfigsResource: strings(configuration_keys);
    DescribeGroupsRequest: strings(groups);
    DescribeLogDirsRequest: leaves(topics);
    DescribeProducersRequest: leaves(topics);
    DescribeTransactionsRequest: strings(transactional_ids);
    DescribeUserScramCredentialsRequest: leaves(users);
    EndTxnRequest: ;
    FindCoordinatorRequest: strings(coordinator_keys);
    HeartbeatRequest: ;
    IncrementalAlterConfigsRequest: parents(resources);
    incremental_alter_configs_request::AlterConfigsResource: leaves(configs);
    InitProducerIdRequest: ;
    JoinGroupRequest: leaves(protocols);
    LeaveGroupRequest: leaves(members);
    ListGroupsRequest: strings(states_filter);
    ListOffsetsRequest: parents(topics);
    list_offsets_request::ListOffsetsTopic: leaves(partitions);
    ListTransactionsRequest: strings(state_filters);
    MetadataRequest: leaves(topics);
    OffsetCommitRequest: parents(topics);
    offset_commit_request::OffsetCommitRequestTopic: leaves(partitions);
    OffsetDeleteRequest: parents(topics);
    offset_delete_request::OffsetDeleteRequestTopic: leaves(partitions);
    OffsetFetchRequest: leaves(topics), parents(groups);
    offset_fetch_request::OffsetFetchRequestGroup: leaves(topics);
    OffsetForLeaderEpochRequest: parents(topics);
    offset_for_leader_epoch_request::OffsetForLeaderTopic: leaves(partitions);
    SyncGroupRequest: leaves(assignments);
    TxnOffsetCommitRequest: parents(topics);
    txn_offset_commit_request::TxnOffsetCommitRequestTopic: leaves(partitions);
    WriteTxnMarkersRequest: parents(markers);
    write_txn_markers_request::WritableTxnMarker: leaves(topics);
}
