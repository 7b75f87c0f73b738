//! Inspecting and aborting transactions, whichever protocol their producers speak.

use millrace_wire::v2::Command;
use serde::Deserialize;

use crate::client::Repeat;
use crate::{Client, Error, TransactionDescription};

impl Client {
    /// The transactions that are open or ending, by id; or every transactional id.
    pub async fn list_transactions(
        &self,
        includes_finished: bool,
    ) -> Result<Vec<TransactionDescription>, Error> {
        self.list_pages(None, includes_finished).await
    }

    /// The transactions that hold readers of `topic` back, and where.
    pub async fn transactions_on(&self, topic: &str) -> Result<Vec<TransactionDescription>, Error> {
        self.list_pages(Some(topic), false).await
    }

    /// A transactional id's latest transaction, with its partitions and groups.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        self.call_about(id, Command::DESCRIBE_TRANSACTION, Repeat::Always)
            .await
    }

    /// Aborts an open transaction. Its producer must start a new epoch before it writes again.
    pub async fn abort_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        self.call_about(id, Command::ABORT_TRANSACTION, Repeat::IfNotAccepted)
            .await
    }

    async fn call_about(
        &self,
        id: &str,
        command: Command,
        repeat: Repeat,
    ) -> Result<TransactionDescription, Error> {
        let reply = self.call(command, repeat, |request| {
            request.field("transactional_id", id);
        });
        serde_json::from_slice(&reply.await?).map_err(Error::protocol)
    }

    async fn list_pages(
        &self,
        topic: Option<&str>,
        all: bool,
    ) -> Result<Vec<TransactionDescription>, Error> {
        #[derive(Deserialize)]
        struct Page {
            transactions: Vec<TransactionDescription>,
        }
        let mut listed: Vec<TransactionDescription> = Vec::new();
        loop {
            let reply = self.call(Command::LIST_TRANSACTIONS, Repeat::Always, |request| {
                request.optional("topic", topic).field("all", all);
                request.optional("after", listed.last().map(|last| &last.id));
            });
            let page: Page = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
            if page.transactions.is_empty() {
                return Ok(listed);
            }
            listed.extend(page.transactions);
        }
    }
}
