//! One consumer connection. It long-polls the consumer's partitions on one broker, and checks
//! every record.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::yield_now;

use super::check::Checker;
use super::connection::Connection;
use super::error::BenchError;
use super::phase::Core;
use super::protocol::cursors::{Cursor, Cursors};
use super::protocol::traits::Fetcher;
use super::values::{Filler, producer_tag};

pub(super) struct Consumer {
    core: Rc<Core>,
    connection: Connection,
    fetcher: Box<dyn Fetcher>,
    cursors: Cursors,
    filler: Filler,
    checker: Checker,
}

impl Consumer {
    /// `None` if `leader` has none of this consumer's partitions.
    pub(super) fn connect(
        core: &Rc<Core>,
        number: u32,
        leader: usize,
    ) -> Result<Option<Self>, BenchError> {
        let (shared, plan) = (&core.shared, &core.shared.plan);
        let cursors: Vec<Cursor> = ((0..).zip(&shared.start_offsets))
            .filter(|(partition, _)| partition % plan.args.consumers == number)
            .filter(|(partition, _)| shared.routes[*partition as usize] == leader)
            .map(|(partition, &offset)| Cursor { partition, offset })
            .collect();
        if cursors.is_empty() {
            return Ok(None);
        }
        let mut checker = Checker::default();
        for cursor in &cursors {
            for producer in 0..plan.args.producers {
                checker.expect(cursor.partition, producer_tag(plan.run, producer));
            }
        }
        Ok(Some(Self {
            core: core.clone(),
            connection: Connection::open(core, shared.leaders[leader])?,
            fetcher: shared.protocol.fetcher()?,
            cursors: Cursors::new(cursors, !plan.args.no_fetch_sessions),
            filler: Filler::new(),
            checker,
        }))
    }

    pub(super) async fn run(mut self) -> Result<(), BenchError> {
        loop {
            if let Some(ends) = self.core.shared.end_offsets.get() {
                self.cursors.drop_finished(ends);
            }
            if self.cursors.all().is_empty() {
                self.core.counts.borrow_mut().checkers.push(self.checker);
                return Ok(());
            }
            self.fetch().await?;
            yield_now().await;
        }
    }

    async fn fetch(&mut self) -> Result<(), BenchError> {
        let request = self.fetcher.request(&mut self.cursors)?;
        let reply = self.connection.call(&request).await?;

        let (shared, counts) = (&self.core.shared, &mut *self.core.counts.borrow_mut());
        let (now_ns, live) = (shared.now_ns(), shared.plan.consumes_live());
        let warm_ns = if live { shared.warm_ns() } else { 0 };
        let first_tag = producer_tag(shared.plan.run, 0);
        let (mut records, mut bytes) = (0, 0);
        self.fetcher
            .records(reply, &mut self.cursors, &mut |partition, value| {
                records += 1;
                bytes += value.len() as u64;
                let Some(stamp) = self.filler.verify(value) else {
                    return self.checker.see_corrupt();
                };
                self.checker
                    .see(partition, stamp.producer_tag, stamp.sequence);
                let ours = stamp.producer_tag.wrapping_sub(first_tag) < shared.plan.args.producers;
                if live && ours && stamp.age_ns(now_ns) + warm_ns <= now_ns {
                    counts.end_to_end.record(stamp.age_ns(now_ns));
                }
            })?;
        shared.consumed_records.fetch_add(records, Relaxed);
        if records > 0 && now_ns >= warm_ns {
            counts.consumed.count(records, bytes, now_ns);
        }
        Ok(())
    }
}
