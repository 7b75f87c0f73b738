//! Finding a topic's records by key.

use std::rc::Rc;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_model::find::FindCursor;
use millrace_runtime::{Permit, pace};
use millrace_state::Error;

use super::access::{Access, Names, Need};
use super::halves::half_access;
use super::handles::{Read, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::services::key_search::KeyQuery;
use crate::services::search::{FOUND_BYTES_MAX, FoundRecords, TopicSearch};

/// Does a bounded part of a search, from `cursor` toward the end of `last_partition`. Of half messages it
/// finds only those that the caller could list, and it names only groups that the caller may describe.
pub struct FindRecords {
    pub topic: TopicHandle<Read>,
    pub query: KeyQuery,
    pub cursor: FindCursor,
    pub last_partition: u32,
    /// It is cut to [`FindRecords::MATCHES_MAX`].
    pub matches_max: usize,
}

impl FindRecords {
    pub const MATCHES_MAX: usize = 256;
}

pub struct FindResult {
    pub found: FoundRecords,
    /// The reply's memory. Hold it until the reply is sent.
    pub permit: Permit,
}

impl Request for FindRecords {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = FindResult;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<FindResult, Error> {
        let topic = &self.topic;
        let work = async {
            let replies = &scope.services().fetcher.replies;
            let permit = replies.reserve(2 * FOUND_BYTES_MAX).await;
            let search = TopicSearch {
                topic,
                query: self.query,
                cursor: self.cursor,
                last_partition: self.last_partition,
                matches_max: self.matches_max.min(Self::MATCHES_MAX),
                halves: half_access(scope)?,
            };
            let found = search.run(&scope.router).await?;
            Ok(FindResult { found, permit })
        };
        let result = scope
            .read(
                (Self::ACCESS, Names::default()),
                std::iter::once(&**topic),
                work,
            )
            .await?;
        let mut result = result.map_err(|error| topic.explain(scope, error))?;
        for found in &mut result.found.records {
            (found.description.groups)
                .retain(|it| scope.may_on(ResourceType::Group, &it.group, AclOperation::Describe));
            pace().await;
        }
        let records = result.found.records.iter();
        scope.charge_read(topic, records.map(|found| found.batch.len()).sum());
        Ok(result)
    }
}
