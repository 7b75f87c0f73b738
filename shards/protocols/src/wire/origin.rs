//! What a CBV2 record says of who wrote it, and in which transaction.

use millrace_broker::api::Stored;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Visibility};
use millrace_wire::v2::{self, cbv2};

pub(super) struct Origin<'a> {
    producer: Producer<&'a str>,
    visibility: Visibility,
    /// A transaction's producer id, as INIT_PRODUCER_ID gave it.
    number: Option<String>,
}

impl<'a> Origin<'a> {
    pub fn of(stored: &'a Stored) -> Self {
        let producer = stored.producer();
        Self {
            number: producer.transaction().map(|number| number.to_string()),
            visibility: stored.visibility,
            producer,
        }
    }

    pub fn producer(&self) -> v2::Producer<'_> {
        let number = self.number.as_deref().unwrap_or_default();
        let (id, epoch, sequence) = match self.producer {
            Producer::Named {
                name,
                epoch,
                sequence,
                ..
            } => (name, epoch, sequence),
            Producer::NamedTransactional {
                epoch, sequence, ..
            } => (number, epoch, sequence),
            Producer::Marker { epoch, .. } => (number, epoch, 0),
            _ => return v2::Producer::default(),
        };
        v2::Producer {
            id,
            epoch,
            sequence,
        }
    }

    pub fn transaction(&self) -> Option<cbv2::Transaction<'a>> {
        let id = match self.producer {
            Producer::NamedTransactional { name, .. } | Producer::Marker { name, .. } => name,
            Producer::Transactional { .. } => "",
            _ => return None,
        };
        let (state, marker) = match self.visibility {
            Visibility::Visible => ("committed", ""),
            Visibility::Open | Visibility::Forgotten => ("open", ""),
            Visibility::Aborted { .. } => ("aborted", ""),
            Visibility::Marker { decision, .. } => match decision {
                Decision::Commit => ("committed", "commit"),
                Decision::Abort => ("aborted", "abort"),
            },
        };
        Some(cbv2::Transaction {
            id,
            state,
            marker,
            ..cbv2::Transaction::default()
        })
    }
}
