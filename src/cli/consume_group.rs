//! `millrace consume --group`: printing records as a group's member.
//!
//! A record is committed only after it has been written out.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use millrace_client::GroupConfig;
use millrace_client::blocking::GroupConsumer;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use super::consume::{Args, WAIT, persisting, print_record};
use super::output::{Outcome, Output, note, printing, reader_has_left};

pub fn run(args: &Args, group: &str) -> Outcome {
    let client = args.client.connect()?;
    // A follower has no use for the ends, but a mistyped name should still fail now.
    let ranges = match args.follow {
        true => client.partition_count(&args.topic).map(|_| Vec::new())?,
        false => client.list_offsets(&args.topic)?,
    };
    let ends: Vec<u64> = ranges.iter().map(|range| range.end).collect();

    // A member that just vanished would keep its partitions until it timed out.
    let (signalled, signal) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
    for number in [SIGINT, SIGTERM] {
        flag::register_conditional_default(number, signalled.clone())?;
        flag::register_usize(number, signal.clone(), number as usize)?;
        flag::register(number, signalled.clone())?;
    }

    let mut config = GroupConfig::default();
    (config.member, config.start, config.fetch.wait) = ("cli".into(), args.from, WAIT);
    config.fetch.filter = args.filter.filter();
    let mut consumer = client.group_consumer(group, &[&args.topic], config)?;
    let printed = printing(|out| print(args, &mut consumer, &ends, &signalled, out));
    let left = consumer.close();
    printed?;
    left?;
    if signalled.load(Relaxed) {
        low_level::emulate_default_handler(signal.load(Relaxed) as i32)?;
    }
    Ok(())
}

fn print(
    args: &Args,
    consumer: &mut GroupConsumer,
    ends: &[u64],
    signalled: &AtomicBool,
    out: &mut Output,
) -> Outcome {
    let mut wanted = args.count.unwrap_or(u64::MAX);
    let mut skipped = 0;
    // So that a start at the end, or at an offset, holds for the group's next member too.
    persisting(args, consumer.commit())?;
    while wanted > 0 && !signalled.load(Relaxed) && !reader_has_left(out) {
        let is_unread = |&(topic, number): &(&str, u32)| {
            consumer.position(topic, number) < ends.get(number as usize).copied()
        };
        if !args.follow && !consumer.assignment().iter().any(is_unread) {
            break;
        }
        let records = persisting(args, consumer.fetch())?;
        let newly_skipped = consumer.skipped() - skipped;
        if newly_skipped > 0 {
            skipped += newly_skipped;
            note(format_args!(
                "skipped {newly_skipped} offsets that retention had deleted"
            ));
        }
        let shown = &records[..records.len().min(wanted.try_into().unwrap_or(usize::MAX))];
        for record in shown {
            print_record(out, record, args.client.json)?;
        }
        out.flush()?;
        wanted -= shown.len() as u64;
        let committed = match shown.len() == records.len() {
            true => consumer.commit(),
            false => consumer.commit_records(shown),
        };
        persisting(args, committed)?;
    }
    Ok(())
}
