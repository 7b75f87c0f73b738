//! Transactions in a lane's checkpoint.

use std::sync::Arc;

use millrace_model::{PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::aborted::{Abort, Horizon};
use super::coordinator::{Coordinator, Transaction};
use super::participants::{Closed, OpenTransaction, Participants};
use crate::codec::DecodeError;

/// A row of a checkpoint.
#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Coordinated(Arc<str>, Arc<Transaction>),
    Open(ProducerId, Arc<OpenTransaction>),
    Closed(ProducerId, Closed),
    Abort(Abort),
    Horizon(PartitionId, Horizon),
}

impl Row {
    pub(crate) fn restore(
        self,
        coordinator: &mut Coordinator,
        participants: &mut Participants,
    ) -> Result<(), DecodeError> {
        match self {
            Self::Coordinated(id, transaction) => coordinator.restore(id, transaction),
            Self::Open(producer, open) => participants.restore(producer, open)?,
            Self::Closed(producer, closed) => participants.remember(producer, closed),
            Self::Abort(abort) => participants.aborts.restore(abort),
            Self::Horizon(id, horizon) => participants.aborts.restore_horizon(id, horizon),
        }
        Ok(())
    }
}

pub(crate) fn into_rows(
    coordinator: Coordinator,
    participants: Participants,
) -> impl Iterator<Item = Row> {
    let (open, closed) = (
        participants.open.into_iter(),
        participants.closed.into_rows(),
    );
    let horizons = participants.aborts.horizons.into_iter();
    (coordinator
        .by_id
        .into_iter()
        .map(|(id, transaction)| Row::Coordinated(id, transaction)))
    .chain(open.map(|(producer, open)| Row::Open(producer, open)))
    .chain(closed.map(|(producer, closed)| Row::Closed(producer, closed)))
    .chain(
        participants
            .aborts
            .queues
            .into_iter()
            .flatten()
            .map(Row::Abort),
    )
    .chain(horizons.map(|(partition, horizon)| Row::Horizon(partition, horizon)))
}
