//! The timer workload: records scheduled for known times, and how late a consumer gets them.
//!
//! It runs on the Rust client. Lateness is by this host's clock, so the broker should share it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use millrace_client::blocking::Client;
use millrace_client::{ConsumerConfig, Delivery, ProducerConfig, Record, Start, TopicOptions};
use serde::Serialize;

use super::args::{BenchArgs, Plan};
use super::check::Faults;
use super::error::BenchError;
use super::latency::{Latencies, Percentiles};
use super::machine::Machine;
use super::report::round;
use super::supervisor::{Supervisor, reach_broker};

/// How long after the last due time a missing record counts as lost.
const GRACE: Duration = Duration::from_secs(20);
const UNANSWERED_MAX: usize = 200_000;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default, Serialize)]
struct Measured {
    scheduled: u64,
    records_per_second: f64,
    delivered: u64,
    early: u64,
    lost: u64,
    duplicated: u64,
    lateness_us: Option<Percentiles>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    measured: &'a Measured,
    parameters: &'a BenchArgs,
    host: Machine,
    notices: &'a [String],
}

/// How far the producer has got, for the consumer.
#[derive(Default)]
struct Progress {
    sent: AtomicU64,
    last_due_ms: AtomicU64,
    is_done: AtomicBool,
    is_abandoned: AtomicBool,
}

fn refused(error: impl ToString) -> BenchError {
    BenchError::Refused(error.to_string())
}

fn since_epoch() -> Duration {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
}

pub(super) fn run(
    server: Option<SocketAddr>,
    host: Machine,
    mut supervisor: Supervisor,
) -> Result<(), BenchError> {
    let plan = supervisor.plan.clone();
    if plan.args.consumers > 1 {
        return Err(BenchError::Flags(
            "--delay takes one consumer at most".into(),
        ));
    }
    let mut scratch = tempfile::Builder::new();
    let scratch = scratch
        .prefix("millrace-bench-")
        .disable_cleanup(plan.args.keep);
    let dir = server
        .is_none()
        .then(|| scratch.tempdir_in(&plan.args.dir))
        .transpose();
    let dir = dir.map_err(BenchError::io("make the broker's directory"))?;
    let mut measured = reach_broker(server, dir.as_ref().map(|dir| dir.path()), &mut supervisor)
        .and_then(|server| measure(server, &mut supervisor));
    if let Some(broker) = supervisor.broker.take() {
        measured = broker.stop_after(measured);
    }
    supervisor.progress.finish_and_clear();
    let measured = &measured?;
    let report = Report {
        measured,
        parameters: &plan.args,
        host,
        notices: &supervisor.notices,
    };
    let text = match plan.args.json {
        true => serde_json::to_string(&report).expect("its keys are text"),
        false => describe(measured),
    };
    writeln!(io::stdout(), "{text}").map_err(BenchError::io("print the result"))?;
    match (measured.early, measured.lost, measured.duplicated) {
        (0, 0, 0) => Ok(()),
        (0, lost, duplicated) => Err(BenchError::Faults(Faults {
            lost,
            duplicated,
            ..Faults::default()
        })),
        (early, ..) => Err(BenchError::Reply(format!("{early} timers fired early"))),
    }
}

fn describe(measured: &Measured) -> String {
    let Measured {
        scheduled,
        records_per_second,
        delivered,
        early,
        lost,
        duplicated,
        ..
    } = measured;
    let mut text = format!("scheduled  {scheduled} records, {records_per_second:.0} a second");
    if let Some(Percentiles {
        p50,
        p99,
        p99_9,
        max,
        ..
    }) = measured.lateness_us
    {
        text += &format!(
            "\ndelivered  {delivered}: {early} early, {lost} lost, {duplicated} duplicated"
        );
        text += &format!("\nlateness   p50 {p50} us, p99 {p99} us, p99.9 {p99_9} us, max {max} us");
    }
    text
}

fn measure(server: SocketAddr, supervisor: &mut Supervisor) -> Result<Measured, BenchError> {
    let plan = &*supervisor.plan.clone();
    let mut config = plan.access.clone();
    config.servers = vec![plan.args.server.clone().unwrap_or(server.to_string())];
    let client = Client::connect(config).map_err(refused)?;
    let options = TopicOptions::new().partitions(plan.args.partitions);
    let options =
        (plan.args.set.iter()).fold(options, |options, (name, value)| options.set(name, value));
    let is_new = match client.create_topic(&plan.topic, options) {
        Err(error) if error.code() == Some("topic_already_exists") => false,
        created => created.map(|_| true).map_err(refused)?,
    };
    let mut config = ConsumerConfig::default();
    config.wait = POLL_INTERVAL;
    let mut consumer = client.consumer(config);
    consumer
        .assign_topic(&plan.topic, Start::Latest)
        .map_err(refused)?;

    let progress = &Progress::default();
    let measured = std::thread::scope(|scope| {
        let receiver =
            (plan.args.consumers > 0).then(|| scope.spawn(|| receive(consumer, plan, progress)));
        let mut rate = schedule(&client, progress, supervisor);
        progress.is_done.store(true, Relaxed);
        while rate.is_ok() && receiver.as_ref().is_some_and(|own| !own.is_finished()) {
            std::thread::sleep(POLL_INTERVAL);
            rate = supervisor.check().and(rate);
        }
        progress.is_abandoned.store(true, Relaxed);
        let received = receiver.map(|own| own.join().expect("it does not panic"));
        Ok(Measured {
            records_per_second: rate?,
            scheduled: progress.sent.load(Relaxed),
            ..received.transpose()?.unwrap_or_default()
        })
    });
    if is_new && !plan.args.keep {
        let deleted = client.delete_topic(&plan.topic).map_err(refused);
        return measured.and_then(|measured| deleted.map(|()| measured));
    }
    measured
}

/// Each value starts with the run, the record's number and its due time. Returns the rate.
fn schedule(
    client: &Client,
    progress: &Progress,
    supervisor: &mut Supervisor,
) -> Result<f64, BenchError> {
    let plan = supervisor.plan.clone();
    let (args, began) = (&plan.args, Instant::now());
    let producer = client
        .producer(ProducerConfig::default())
        .map_err(refused)?;
    let delay_ms = args.timers.delay.unwrap_or_default().as_millis() as u64;
    let spread_ms = args.timers.delay_spread.unwrap_or_default().as_millis() as u64;
    let (mut value, mut unanswered) = (vec![0; args.size as usize], VecDeque::<Delivery>::new());
    let mut watched = began;
    for number in 0..(args.max_bytes / args.size).min(u32::MAX.into()) {
        let elapsed = began.elapsed();
        let turn = args.rate.map_or(elapsed, |rate| {
            Duration::from_secs_f64(number as f64 / rate as f64)
        });
        if turn >= args.duration {
            break;
        }
        if turn > elapsed {
            // A millisecond's records leave together, which leaves the core to the consumer.
            std::thread::sleep((turn - elapsed).max(Duration::from_millis(1)));
        }
        if watched.elapsed() >= POLL_INTERVAL {
            watched = Instant::now();
            supervisor.check()?;
            supervisor.show(format!("{number} scheduled"));
            if supervisor.is_low_on_space()? {
                break;
            }
        }
        let due_ms = (since_epoch().as_millis() as u64).saturating_add(delay_ms);
        let due_ms = due_ms
            .saturating_add(fastrand::u64(..=spread_ms))
            .min(i64::MAX as u64);
        let stamp = u128::from(plan.run) << 96 | u128::from(number) << 64 | u128::from(due_ms);
        value[..16].copy_from_slice(&stamp.to_le_bytes());
        let record = Record::new(&value).deliver_at(UNIX_EPOCH + Duration::from_millis(due_ms));
        unanswered.push_back(producer.send(&plan.topic, record).map_err(refused)?);
        progress.sent.store(number + 1, Relaxed);
        progress.last_due_ms.fetch_max(due_ms, Relaxed);
        if unanswered.len() > UNANSWERED_MAX
            && let Some(oldest) = unanswered.pop_front()
        {
            oldest.wait().map_err(refused)?;
        }
    }
    producer.flush().map_err(refused)?;
    Ok(round(
        progress.sent.load(Relaxed) as f64 / began.elapsed().as_secs_f64(),
    ))
}

fn receive(
    mut consumer: millrace_client::blocking::Consumer,
    plan: &Plan,
    progress: &Progress,
) -> Result<Measured, BenchError> {
    let (mut measured, mut lateness, mut seen) =
        (Measured::default(), Latencies::default(), Vec::new());
    while !progress.is_abandoned.load(Relaxed) {
        let records = consumer.fetch().map_err(refused)?;
        let now = since_epoch();
        let stamps = records
            .iter()
            .filter_map(|record| record.value.as_ref()?.first_chunk());
        for stamp in stamps.map(|bytes| u128::from_le_bytes(*bytes)) {
            if (stamp >> 96) as u32 != plan.run {
                continue;
            }
            let (number, due) = (
                (stamp >> 64) as u32 as usize,
                Duration::from_millis(stamp as u64),
            );
            seen.resize(seen.len().max(number + 1), false);
            match std::mem::replace(&mut seen[number], true) {
                true => measured.duplicated += 1,
                false => measured.delivered += 1,
            }
            match now.checked_sub(due) {
                Some(late) => lateness.record(late.as_nanos() as u64),
                None => measured.early += 1,
            }
        }
        let is_done = progress.is_done.load(Relaxed);
        measured.lost = progress
            .sent
            .load(Relaxed)
            .saturating_sub(measured.delivered);
        let last_due = Duration::from_millis(progress.last_due_ms.load(Relaxed));
        if is_done && (measured.lost == 0 || (records.is_empty() && now > last_due + GRACE)) {
            break;
        }
    }
    measured.lateness_us = lateness.percentiles();
    Ok(measured)
}
