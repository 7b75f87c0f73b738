//! Inspecting and aborting transactions, whichever protocol their producers speak.

use millrace_wire::v2::Command;
use millrace_wire::v2::extension::TransactionDescription;
use serde::Deserialize;

use crate::error::Error;
use crate::pool::{Pool, Repeat};

pub(crate) async fn call_on_id(
    pool: &Pool,
    id: &str,
    command: Command,
    repeat: Repeat,
) -> Result<TransactionDescription, Error> {
    let reply = pool.call(command, repeat, |request| {
        request.field("transactional_id", id);
    });
    serde_json::from_slice(&reply.await?).map_err(Error::protocol)
}

pub(crate) async fn list_pages(
    pool: &Pool,
    topic: Option<&str>,
    all: bool,
) -> Result<Vec<TransactionDescription>, Error> {
    #[derive(Deserialize)]
    struct Page {
        transactions: Vec<TransactionDescription>,
    }
    let mut listed: Vec<TransactionDescription> = Vec::new();
    loop {
        let reply = pool.call(Command::LIST_TRANSACTIONS, Repeat::Always, |request| {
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
