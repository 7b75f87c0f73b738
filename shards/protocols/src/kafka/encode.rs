//! Encoding a large response an element at a time.
//!
//! The `kafka-protocol` crate encodes a whole structure in one call. So it is given each large
//! structure with its list left empty, and the elements are written into that gap and dropped.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;
use millrace_wire::kafka::put_length;

use super::decode::Form;

/// A structure that is within both of these is encoded in one call.
const WHOLE_ELEMENTS_MAX: usize = 128;
const WHOLE_BYTES_MAX: usize = 16 << 10;

pub(super) type Encoded<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A structure that can be encoded in steps.
pub(super) trait Tree: Encodable + 'static {
    /// The elements in its lists. The count may stop once it is too many to encode at once.
    fn element_count(&self) -> usize;

    /// Writes it as far as its first list that is not empty, or else whole.
    fn open(self, out: &mut Vec<u8>, form: Form) -> Encoded<Option<Open>>;

    fn is_small(&self, version: i16) -> bool {
        self.element_count() <= WHOLE_ELEMENTS_MAX
            && (self.compute_size(version)).is_ok_and(|bytes| bytes <= WHOLE_BYTES_MAX)
    }
}

/// Writes a list's next element, or the start of it. `None` after the last.
type WriteNext = Box<dyn FnMut(&mut Vec<u8>) -> Option<Encoded<Option<Open>>>>;

/// A structure that is written as far as some element of its list.
pub(super) struct Open {
    write_next: WriteNext,
    /// The fields after the list.
    end: Vec<u8>,
}

/// One structure on its way out: those that are open, the innermost last.
pub(super) struct Steps(Vec<Open>);

impl Steps {
    pub fn start(tree: impl Tree, out: &mut Vec<u8>, form: Form) -> Encoded<Self> {
        Ok(Self(Vec::from_iter(parents::write(tree, out, form)?)))
    }

    /// Writes a little more, unless all is written.
    pub fn write_more(&mut self, out: &mut Vec<u8>) -> Encoded<bool> {
        let Some(open) = self.0.last_mut() else {
            return Ok(false);
        };
        match (open.write_next)(out) {
            Some(inner) => self.0.extend(inner?),
            None => {
                out.append(&mut open.end);
                self.0.pop();
            }
        }
        Ok(true)
    }
}

/// Writes `shell` as far as the first of `length` elements of `list`, which it has empty. Returns the
/// fields after the list.
pub(super) fn write_start<S: Encodable, T: Default>(
    mut shell: S,
    list: fn(&mut S) -> &mut Vec<T>,
    length: usize,
    out: &mut Vec<u8>,
    form: Form,
) -> Encoded<Vec<u8>> {
    let (start, mut longer) = (out.len(), Vec::new());
    shell.encode(out, form.version)?;
    // With one element, the first byte to differ is the last of the list's length.
    list(&mut shell).push(T::default());
    shell.encode(&mut longer, form.version)?;
    let differs = (out[start..].iter().zip(&longer)).position(|(one, other)| one != other);
    let end = out.split_off(start + differs.ok_or("this version lacks one of its lists")? + 1);
    out.truncate(out.len() - if form.is_flexible { 1 } else { 4 });
    put_length(out, form.is_flexible, length);
    Ok(end)
}

fn open<S: Encodable, T: Default + 'static>(
    mut shell: S,
    list: fn(&mut S) -> &mut Vec<T>,
    write: fn(T, &mut Vec<u8>, Form) -> Encoded<Option<Open>>,
    out: &mut Vec<u8>,
    form: Form,
) -> Encoded<Option<Open>> {
    let mut items = std::mem::take(list(&mut shell)).into_iter();
    Ok(Some(Open {
        end: write_start(shell, list, items.len(), out, form)?,
        write_next: Box::new(move |out| Some(write(items.next()?, out, form))),
    }))
}

/// Elements that are encoded in one call.
mod leaves {
    use super::*;

    pub fn count<T>(items: &[T]) -> usize {
        items.len()
    }

    pub fn write(item: impl Encodable, out: &mut Vec<u8>, form: Form) -> Encoded<Option<Open>> {
        item.encode(out, form.version)?;
        Ok(None)
    }
}

/// Elements that may have long lists themselves.
mod parents {
    use super::*;

    pub fn count(items: &[impl Tree]) -> usize {
        let first = items.iter().take(WHOLE_ELEMENTS_MAX);
        items.len() + first.map(Tree::element_count).sum::<usize>()
    }

    pub fn write(item: impl Tree, out: &mut Vec<u8>, form: Form) -> Encoded<Option<Open>> {
        match item.is_small(form.version) {
            true => leaves::write(item, out, form),
            false => item.open(out, form),
        }
    }
}

/// Each row is a structure, and its lists that can be long. No version has two of them.
macro_rules! trees {
    ($($type:ty: $($kind:ident($field:ident)),*;)*) => {$(
        impl Tree for $type {
            fn element_count(&self) -> usize {
                0 $(+ $kind::count(&self.$field))*
            }

            fn open(self, out: &mut Vec<u8>, form: Form) -> Encoded<Option<Open>> {
                $(if !self.$field.is_empty() {
                    return open(self, |it| &mut it.$field, $kind::write, out, form);
                })*
                leaves::write(self, out, form)
            }
        }
    )*};
}

trees! {
    AddOffsetsToTxnResponse: ;
    AddPartitionsToTxnResponse: parents(results_by_topic_v3_and_below);
    add_partitions_to_txn_response::AddPartitionsToTxnTopicResult: leaves(results_by_partition);
    AlterClientQuotasResponse: parents(entries);
    alter_client_quotas_response::EntryData: leaves(entity);
    AlterConfigsResponse: leaves(responses);
    AlterUserScramCredentialsResponse: leaves(results);
    ApiVersionsResponse: ;
    CreateAclsResponse: leaves(results);
    CreatePartitionsResponse: leaves(results);
    CreateTopicsResponse: leaves(topics);
    DeleteAclsResponse: parents(filter_results);
    delete_acls_response::DeleteAclsFilterResult: leaves(matching_acls);
    DeleteGroupsResponse: leaves(results);
    DeleteRecordsResponse: parents(topics);
    delete_records_response::DeleteRecordsTopicResult: leaves(partitions);
    DeleteTopicsResponse: leaves(responses);
    DescribeAclsResponse: parents(resources);
    describe_acls_response::DescribeAclsResource: leaves(acls);
    DescribeClientQuotasResponse: ;
    DescribeClusterResponse: ;
    DescribeConfigsResponse: leaves(results);
    DescribeGroupsResponse: parents(groups);
    describe_groups_response::DescribedGroup: leaves(members);
    DescribeLogDirsResponse: parents(results);
    describe_log_dirs_response::DescribeLogDirsResult: parents(topics);
    describe_log_dirs_response::DescribeLogDirsTopic: leaves(partitions);
    DescribeProducersResponse: parents(topics);
    describe_producers_response::TopicResponse: parents(partitions);
    describe_producers_response::PartitionResponse: leaves(active_producers);
    DescribeTransactionsResponse: parents(transaction_states);
    describe_transactions_response::TransactionState: leaves(topics);
    DescribeUserScramCredentialsResponse: leaves(results);
    EndTxnResponse: ;
    FindCoordinatorResponse: leaves(coordinators);
    HeartbeatResponse: ;
    IncrementalAlterConfigsResponse: leaves(responses);
    InitProducerIdResponse: ;
    JoinGroupResponse: leaves(members);
    LeaveGroupResponse: leaves(members);
    ListGroupsResponse: leaves(groups);
    ListOffsetsResponse: parents(topics);
    list_offsets_response::ListOffsetsTopicResponse: leaves(partitions);
    ListTransactionsResponse: leaves(transaction_states);
    MetadataResponse: leaves(topics);
    OffsetCommitResponse: parents(topics);
    offset_commit_response::OffsetCommitResponseTopic: leaves(partitions);
    OffsetDeleteResponse: parents(topics);
    offset_delete_response::OffsetDeleteResponseTopic: leaves(partitions);
    OffsetFetchResponse: parents(topics), parents(groups);
    offset_fetch_response::OffsetFetchResponseTopic: leaves(partitions);
    offset_fetch_response::OffsetFetchResponseGroup: parents(topics);
    offset_fetch_response::OffsetFetchResponseTopics: leaves(partitions);
    OffsetForLeaderEpochResponse: parents(topics);
    offset_for_leader_epoch_response::OffsetForLeaderTopicResult: leaves(partitions);
    SyncGroupResponse: ;
    TxnOffsetCommitResponse: parents(topics);
    txn_offset_commit_response::TxnOffsetCommitResponseTopic: leaves(partitions);
    WriteTxnMarkersResponse: parents(markers);
    write_txn_markers_response::WritableTxnMarkerResult: parents(topics);
    write_txn_markers_response::WritableTxnMarkerTopicResult: leaves(partitions);
}
