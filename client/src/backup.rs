//! Taking a backup of a running broker or cluster.

use std::fmt;

use bytes::Bytes;
use millrace_wire::v2::{Command, RequestWriter};

use crate::connection::Connection;
use crate::error::Error;
use crate::pool::Pool;
use crate::retry::within;

/// The bytes of a backup, on a connection of their own. Dropping it ends the backup.
pub struct Backup {
    pool: Pool,
    request_id: u64,
    /// `None` after the end.
    connection: Option<Connection>,
}

impl Backup {
    pub(crate) async fn start(pool: &Pool) -> Result<Self, Error> {
        let mut connection = pool.connection(&None).await?;
        let request_id = connection.enqueue(Command::BACKUP, |out| _ = RequestWriter::new(out))?;
        Ok(Backup {
            pool: pool.clone(),
            request_id,
            connection: Some(connection),
        })
    }

    /// The next bytes, or `None` once all have come. After an error, begin a new backup.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, Error> {
        let Some(connection) = &mut self.connection else {
            return Ok(None);
        };
        let timeout = self.pool.config().request_timeout;
        let bytes = within(timeout, connection.receive(self.request_id))
            .await?
            .into_result()?;
        if bytes.is_empty() {
            self.connection = None;
        }
        Ok(Some(bytes).filter(|bytes| !bytes.is_empty()))
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backup").finish_non_exhaustive()
    }
}
