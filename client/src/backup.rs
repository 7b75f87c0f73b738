//! Taking a backup of a running broker or cluster.

use std::fmt;

use bytes::Bytes;
use millrace_wire::v2::{Command, RequestWriter};

use crate::connection::Connection;
use crate::retry::within;
use crate::{Client, Error};

/// The bytes of a backup, on a connection of their own. Dropping it ends the backup.
pub struct Backup {
    client: Client,
    request_id: u64,
    /// `None` after the end.
    connection: Option<Connection>,
}

impl Client {
    /// Begins a copy of the whole store, as it is at one moment before the first bytes come. It
    /// needs `admin`. `millrace restore` makes a store of the bytes.
    pub async fn backup(&self) -> Result<Backup, Error> {
        let mut connection = self.connection(&None).await?;
        let request_id = connection.enqueue(Command::BACKUP, |out| _ = RequestWriter::new(out))?;
        Ok(Backup {
            client: self.clone(),
            request_id,
            connection: Some(connection),
        })
    }
}

impl Backup {
    /// The next bytes, or `None` once all have come. After an error, begin a new backup.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, Error> {
        let Some(connection) = &mut self.connection else {
            return Ok(None);
        };
        let timeout = self.client.config().request_timeout;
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
