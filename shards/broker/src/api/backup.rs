//! Taking a backup of the whole cluster.

use std::rc::Rc;

use bytes::Bytes;
use millrace_model::acl::AclOperation;
use millrace_state::{Error, Outcome};

use super::access::{Access, Need};
use super::request::Request;
use super::scope::Scope;
use crate::services::backup::Backup;

/// Cuts every log at one moment, which is after this request.
pub struct BeginBackup;

/// A backup that has yet to be read. Dropping it frees the files that it holds.
pub struct OpenBackup {
    backup: Backup,
    unsent: Bytes,
}

impl Request for BeginBackup {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::All)]);
    type Reply = OpenBackup;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<OpenBackup, Error> {
        scope.router.current_catalog().await?;
        let backup = Backup::begin(&scope.router).await;
        scope.audit_change("cluster.backup", "", "", &backup);
        let backup = backup?;
        tracing::info!(caller = ?scope.principal(), "a backup has begun");
        Ok(OpenBackup {
            backup,
            unsent: Bytes::new(),
        })
    }
}

/// Asks for a backup's next bytes, of which there are none at its end. After an error, begin again.
pub struct ReadBackup<'a> {
    pub backup: &'a mut OpenBackup,
    pub bytes_max: usize,
}

impl Request for ReadBackup<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::All)]);
    type Reply = Option<Bytes>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<Bytes>, Error> {
        if scope.is_hung_up() {
            let outcome = Outcome::NotAccepted;
            return Err(Error::ShuttingDown { outcome });
        }
        let OpenBackup { backup, unsent } = self.backup;
        if unsent.is_empty() {
            let Some(bytes) = backup.next_bytes().await? else {
                tracing::info!(caller = ?scope.principal(), "a backup was sent whole");
                return Ok(None);
            };
            *unsent = bytes.into();
        }
        let part = unsent.split_to(unsent.len().min(self.bytes_max));
        scope.shared.counters.backup_bytes.add(part.len() as u64);
        Ok(Some(part))
    }
}
