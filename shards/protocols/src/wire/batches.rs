//! Stored batches as the CBV2 batches of replies.

use millrace_broker::api::{EventStreamHandle, Read, STORED_BYTES_MAX, Stored, steps};
use millrace_model::steps::Steps;
use millrace_state::Error;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Visibility};
use millrace_wire::v2::transcode::{ReplyWriter, Window};
use millrace_wire::v2::{self, cbv2};

use super::call::Call;

/// What a CBV2 record says of who wrote it, and in which transaction.
pub(super) struct WrittenBy<'a> {
    producer: Producer<&'a str>,
    visibility: Visibility,
    /// A transaction's producer id, as INIT_PRODUCER_ID gave it.
    number: Option<String>,
}

impl<'a> WrittenBy<'a> {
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

async fn push_event(
    call: &Call,
    writer: &mut ReplyWriter<'_>,
    stored: &Stored,
    steps: &mut Steps,
) -> Result<(), Error> {
    let (batch, written_by) = (stored.batch(), WrittenBy::of(stored));
    let plain = call
        .session
        .caller
        .inflater()
        .inflate_batch(&batch, STORED_BYTES_MAX)
        .await
        .map_err(Error::damaged)?;
    let pushed = writer
        .push_in_steps(&batch, &plain, written_by.producer(), None, steps)
        .await;
    pushed.map(drop).map_err(Error::damaged)
}

fn event_writer<'o>(out: &'o mut Vec<u8>, stream: &'o EventStreamHandle<Read>) -> ReplyWriter<'o> {
    let window = window(0, u32::MAX, usize::MAX);
    ReplyWriter::new(out, stream.topic_name(), stream.partition() as i32, window)
}

/// Appends a batch of `events` to `out`. Each is dropped once it is there.
pub(super) async fn write_batch(
    call: &Call,
    out: &mut Vec<u8>,
    stream: &EventStreamHandle<Read>,
    events: impl IntoIterator<Item = Stored>,
) -> Result<(), Error> {
    let (mut writer, steps) = (event_writer(out, stream), &mut steps());
    for stored in events {
        push_event(call, &mut writer, &stored, steps).await?;
    }
    Ok(())
}

/// Gives the size of each event of `stream` in such a batch.
pub(super) fn sizer(
    call: &Call,
    stream: &EventStreamHandle<Read>,
) -> impl AsyncFnMut(&Stored) -> Result<usize, Error> {
    let mut scratch = Vec::new();
    async move |stored| {
        scratch.clear();
        let mut writer = event_writer(&mut scratch, stream).within(0);
        push_event(call, &mut writer, stored, &mut steps()).await?;
        Ok(writer.needed().unwrap_or(0))
    }
}

pub(super) fn window(from_offset: u64, records_max: u32, bytes_max: usize) -> Window {
    Window {
        from_offset,
        end_offset: None,
        records_max,
        bytes_max,
        decompressed_bytes_max: STORED_BYTES_MAX,
    }
}
