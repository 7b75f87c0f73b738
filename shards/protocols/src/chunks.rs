//! A reply of any size, written a step at a time. It grows in chunks, so that nothing is moved again,
//! and within the memory that its query has reserved.

use bytes::Bytes;
use millrace_broker::api::Caller;
use millrace_runtime::pace;
use millrace_wire::splice::Splices;

/// Large enough to be sent without another copy.
const CHUNK_BYTES: usize = 128 << 10;
/// The steps that share one look at the clock.
const STEPS_PER_PACE: u32 = 8;

#[derive(Default)]
pub(crate) struct Chunks {
    full: Vec<Bytes>,
    full_bytes: usize,
    /// Append to this, and then call [`Chunks::step`].
    pub tail: Vec<u8>,
    steps: u32,
}

impl Chunks {
    pub fn bytes(&self) -> usize {
        self.full_bytes + self.tail.len()
    }

    /// Ends a step of writing. It may wait for the core, or for memory.
    pub async fn step(&mut self, caller: &Caller) {
        if self.tail.len() >= CHUNK_BYTES {
            self.close_tail();
            self.steps = 0;
        } else {
            self.steps += 1;
        }
        caller.cover(self.full_bytes + self.tail.capacity()).await;
        if self.steps.is_multiple_of(STEPS_PER_PACE) {
            pace().await;
        }
    }

    pub fn append(&mut self, mut other: Self) {
        if !other.full.is_empty() {
            self.close_tail();
            self.full_bytes += other.full_bytes;
            self.full.append(&mut other.full);
        }
        self.tail.append(&mut other.tail);
    }

    fn close_tail(&mut self) {
        self.full_bytes += self.tail.len();
        self.full.push(Bytes::copy_from_slice(&self.tail));
        self.tail.clear();
    }

    /// Adds all that was written to the end of the frame whose buffer is `out`.
    pub fn finish(self, out: &mut Vec<u8>) -> Splices {
        let mut splices = Splices::default();
        self.full.iter().for_each(|chunk| splices.put(out, chunk));
        out.extend_from_slice(&self.tail);
        splices
    }
}
