//! Acks, nacks, extensions and giving up. Neighbouring receipts travel as one, and are sent singly
//! only if that is refused.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use millrace_model::queue::QUEUE_BATCH_MAX;
use millrace_model::receipt::Receipt;
use millrace_wire::v2::extension::decode_settled;
use millrace_wire::v2::{Command, RequestWriter, TypedError};

use crate::error::Error;
use crate::pool::{Pool, Repeat};
use crate::retry::{Retries, millis};

/// The right to settle one message. As text it is one word, which any client of the cluster can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueReceipt(pub(super) Receipt);

impl fmt::Display for QueueReceipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for QueueReceipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self(text.parse().map_err(TypedError::from)?))
    }
}

/// For each receipt, the one to use from now on.
type Results = Vec<Result<QueueReceipt, Error>>;

pub(crate) async fn ack(pool: &Pool, receipts: &[QueueReceipt]) -> Result<(), Error> {
    ack_each(pool, receipts).await?.into_iter().collect()
}

pub(crate) async fn ack_each(
    pool: &Pool,
    receipts: &[QueueReceipt],
) -> Result<Vec<Result<(), Error>>, Error> {
    let results = settle(pool, Command::ACK, receipts, |_| {}).await?;
    Ok(results.into_iter().map(|result| result.map(drop)).collect())
}

pub(crate) async fn nack(pool: &Pool, receipts: &[QueueReceipt]) -> Result<(), Error> {
    nack_each(pool, receipts).await?.into_iter().collect()
}

pub(crate) async fn nack_each(
    pool: &Pool,
    receipts: &[QueueReceipt],
) -> Result<Vec<Result<(), Error>>, Error> {
    release(pool, Command::NACK, receipts, None).await
}

pub(crate) async fn nack_delayed_each(
    pool: &Pool,
    receipts: &[QueueReceipt],
    delay: Duration,
) -> Result<Vec<Result<(), Error>>, Error> {
    release(pool, Command::NACK_DELAYED, receipts, Some(delay)).await
}

pub(crate) async fn dead_letter_each(
    pool: &Pool,
    receipts: &[QueueReceipt],
) -> Result<Vec<Result<(), Error>>, Error> {
    release(pool, Command::DEAD_LETTER, receipts, None).await
}

async fn release(
    pool: &Pool,
    command: Command,
    receipts: &[QueueReceipt],
    delay: Option<Duration>,
) -> Result<Vec<Result<(), Error>>, Error> {
    let nonce = fastrand::u64(1..);
    let fields = |request: &mut RequestWriter<'_>| {
        request.field("nonce", nonce);
        request.optional("delay_ms", delay.map(millis));
    };
    let results = settle(pool, command, receipts, fields).await?;
    Ok(results.into_iter().map(|result| result.map(drop)).collect())
}

pub(crate) async fn extend_each(
    pool: &Pool,
    receipts: &[QueueReceipt],
    invisible: Duration,
) -> Result<Vec<Result<QueueReceipt, Error>>, Error> {
    let (nonce, invisible_ms) = (fastrand::u64(1..), millis(invisible));
    let fields = |request: &mut RequestWriter<'_>| {
        request.field("nonce", nonce);
        request.field("invisible_ms", invisible_ms);
    };
    settle(pool, Command::EXTEND, receipts, fields).await
}

async fn settle(
    pool: &Pool,
    command: Command,
    receipts: &[QueueReceipt],
    fields: impl Fn(&mut RequestWriter<'_>),
) -> Result<Results, Error> {
    let mut results: Results = receipts.iter().copied().map(Ok).collect();
    let (mut pending, mut retries) = (runs(receipts), Retries::new(pool.config()));
    while !pending.is_empty() {
        let most = pending.len().min(QUEUE_BATCH_MAX as usize);
        let sent = Vec::from_iter(pending.drain(..most));
        let reply = pool.call(command, Repeat::Always, |request| {
            fields(request.bytes("receipts", &encode(receipts, &sent)));
        });
        let answers = decode_settled(&reply.await?, sent.len())?;
        let (mut again, mut retryable) = (Vec::new(), None);
        for (run, answer) in sent.into_iter().zip(answers) {
            match answer.map_err(Error::from) {
                Ok(renewed) => {
                    for (at, skip) in run.zip(0..) {
                        let (old, count) = (receipts[at].0, 1);
                        let new = renewed.map(|(lease, _)| Receipt { lease, skip, count });
                        results[at] = Ok(QueueReceipt(new.unwrap_or(old)));
                    }
                }
                Err(error) if error.is_retryable() => {
                    results[run.clone()].fill(Err(error.clone()));
                    again.push(run);
                    retryable = Some(error);
                }
                Err(_) if run.len() > 1 => pending.extend(run.map(|at| at..at + 1)),
                Err(error) => results[run.start] = Err(error),
            }
        }
        if let Some(error) = retryable
            && retries.pause_after(error).await.is_ok()
        {
            pending.extend(again);
        }
    }
    Ok(results)
}

/// The positions of receipts that follow each other in one lease.
pub(crate) fn runs(receipts: &[QueueReceipt]) -> Vec<Range<usize>> {
    let follows = |QueueReceipt(one): &QueueReceipt, QueueReceipt(next): &QueueReceipt| {
        (one.lease, one.count, next.count) == (next.lease, 1, 1)
            && one.skip.checked_add(1) == Some(next.skip)
    };
    let mut end = 0;
    let run = |run: &[QueueReceipt]| {
        end += run.len();
        end - run.len()..end
    };
    receipts.chunk_by(follows).map(run).collect()
}

/// The value of a `receipts` field.
pub(crate) fn encode(receipts: &[QueueReceipt], runs: &[Range<usize>]) -> Vec<u8> {
    let mut value = Vec::new();
    for run in runs {
        let mut receipt = receipts[run.start].0;
        receipt.count = receipt.count.max(run.len() as u32);
        receipt.encode(&mut value);
    }
    value
}
