//! A partition's queue against a model broker that refuses, loses and delays.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrace_model::Outcome;
use millrace_model::batch::Batch;
use millrace_wire::v2::TypedError;

use super::queue::{Answer, Attempt, Queue, Settled};
use crate::config::Config;
use crate::error::Error;
use crate::producer::config::ProducerConfig;
use crate::producer::delivery::Delivery;
use crate::record::Record;
use crate::retry::Backoff;

/// One partition, with the broker's rules for one producer.
#[derive(Default)]
struct Model {
    log: Vec<usize>,
    epoch: i64,
    /// By sequence, from 1.
    offsets: Vec<u64>,
}

fn refusal(code: &str, outcome: Outcome) -> Answer {
    Err(TypedError::new(code).with_outcome(outcome).into())
}

impl Model {
    fn publish(&mut self, attempt: &Attempt) -> Answer {
        let batch = Batch::parse(&attempt.batch).unwrap();
        let (first, count) = (attempt.sequence as usize, batch.count() as usize);
        if first > 0 {
            let known = if attempt.epoch == self.epoch {
                self.offsets.len()
            } else {
                0
            };
            if attempt.epoch < self.epoch {
                return refusal("stale_producer_epoch", Outcome::NotAccepted);
            } else if first > known + 1 {
                return refusal("idempotency_gap", Outcome::NotAccepted);
            } else if first <= known {
                return Ok(Some(self.offsets[first + count - 2]));
            }
            self.epoch = attempt.epoch;
            self.offsets.truncate(known);
        }
        for record in batch.records(0).unwrap().iter() {
            self.offsets.push(self.log.len() as u64);
            let value = record.unwrap().value.unwrap();
            self.log
                .push(usize::from_be_bytes(value.try_into().unwrap()));
        }
        Ok(Some(self.log.len() as u64 - 1))
    }
}

/// Sends 200 numbered records through faults. Without `harsh`, all faults pass.
fn run(seed: u64, idempotent: bool, harsh: bool) -> (Vec<Delivery>, Vec<usize>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let config = ProducerConfig {
        idempotent,
        delivery_timeout: Duration::from_millis(if harsh { 150 } else { u64::MAX }),
        ..ProducerConfig::default()
    };
    let mut fixed_pauses = Config::new(["unused"]);
    (fixed_pauses.backoff_min, fixed_pauses.backoff_max) = (Duration::ZERO, Duration::ZERO);
    let mut queue = Queue::new("t".into(), 0, &config, Backoff::new(&fixed_pauses));
    let (mut model, mut settled) = (Model::default(), Settled::default());
    let (mut now, mut deliveries) = (Instant::now(), Vec::new());
    let (mut on_wire, mut strays) = (VecDeque::new(), VecDeque::new());
    let mut replies: Vec<(u64, Answer)> = Vec::new();

    for step in 0.. {
        assert!(step < 100_000, "seed {seed}: the queue is stuck");
        if deliveries.len() == 200 && queue.is_empty() {
            break;
        }
        now += Duration::from_millis(1);
        match rng.u8(..100) {
            0..20 if deliveries.len() < 200 => {
                if !queue.has_room(8, 100) {
                    queue.open(now, 8);
                }
                deliveries.push(queue.push(&Record::new(&deliveries.len().to_be_bytes()), 0, 1));
            }
            20..50 => on_wire.extend(queue.next_attempt(now, step).map(|attempt| (step, attempt))),
            50..70 => {
                let Some((id, attempt)) = on_wire.pop_front() else {
                    continue;
                };
                let answer = match rng.u8(..25) {
                    0 => refusal("storage_full", Outcome::NotAccepted),
                    1 => model
                        .publish(&attempt)
                        .and(refusal("request_timeout", Outcome::Unknown)),
                    2 if harsh => refusal("record_too_large", Outcome::NotAccepted),
                    _ => model.publish(&attempt),
                };
                replies.push((id, answer));
            }
            70..90 if !replies.is_empty() => {
                let (id, answer) = replies.swap_remove(rng.usize(..replies.len()));
                queue.answer(id, answer);
            }
            90 => {
                // The connection breaks, but what it carried may still arrive.
                let ids = on_wire
                    .iter()
                    .map(|sent| sent.0)
                    .chain(replies.drain(..).map(|r| r.0));
                ids.for_each(|id| queue.answer(id, Err(Error::Timeout(Duration::ZERO))));
                strays.extend(on_wire.drain(..).filter(|_| rng.bool()));
            }
            91..93 => {
                _ = strays
                    .pop_front()
                    .map(|(_, attempt)| model.publish(&attempt))
            }
            _ => {}
        }
        queue.settle(now, None, &mut settled);
    }
    for (_, attempt) in strays.iter().chain(&on_wire) {
        _ = model.publish(attempt);
    }
    assert_eq!(settled.freed_bytes, 200, "seed {seed}");
    (deliveries, model.log)
}

#[test]
fn passing_faults_cost_an_idempotent_producer_nothing() {
    for seed in 0..200 {
        let (deliveries, log) = run(seed, true, false);
        assert!(log.into_iter().eq(0..200), "seed {seed}");
        let offsets = deliveries
            .into_iter()
            .map(|d| d.wait().unwrap().offset.unwrap());
        assert!(offsets.eq(0..200), "seed {seed}");
    }
}

#[test]
fn every_result_is_true_and_no_record_is_stored_twice() {
    for idempotent in [true, false] {
        let mut seen = [0; 3];
        for seed in 0..300 {
            let (deliveries, log) = run(seed, idempotent, true);
            assert!(!idempotent || log.is_sorted(), "seed {seed}: {log:?}");
            for (value, delivery) in deliveries.into_iter().enumerate() {
                let copies = log.iter().filter(|stored| **stored == value).count();
                let (case, truthful) = match delivery.wait() {
                    Ok(receipt) => (0, log[receipt.offset.unwrap() as usize] == value),
                    Err(error) if error.outcome == Outcome::NotAccepted => (1, copies == 0),
                    Err(_) => (2, true),
                };
                assert!(truthful && copies <= 1, "seed {seed}, record {value}");
                seen[case] += 1;
            }
        }
        assert!(seen.iter().all(|count| *count > 100), "{seen:?}");
    }
}
