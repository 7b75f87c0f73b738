//! The budgets of one shard, which shrink while its connections need more than their own share.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use millrace_runtime::Budget;

use crate::memory::Share;
use crate::options::Options;

/// The shares that are used a request at a time, and so can do with less.
const LENDERS: [Share; 4] = [Share::Frames, Share::Work, Share::Replies, Share::Waits];
const LENT_PERCENT_MAX: usize = 75;

pub struct Memory {
    connection_bytes: usize,
    lender_bytes: usize,
    lent_percent: Cell<usize>,
    /// Each with its full limit. There are a few for the shard, and for each lane.
    budgets: RefCell<Vec<(Weak<Budget>, usize)>>,
}

impl Memory {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            connection_bytes: options.share_bytes(Share::Connections),
            lender_bytes: LENDERS.map(|it| options.share_bytes(it)).iter().sum(),
            lent_percent: Cell::new(0),
            budgets: RefCell::default(),
        }
    }

    /// A budget of `bytes` from the share of frames, work, replies or waits.
    pub fn budget(&self, bytes: usize) -> Rc<Budget> {
        let (budget, mut all) = (Budget::new(bytes), self.budgets.borrow_mut());
        budget.set_reduced_limit(self.rest_of(bytes), bytes);
        all.retain(|(budget, _)| budget.strong_count() > 0);
        all.push((Rc::downgrade(&budget), bytes));
        budget
    }

    /// With all that the budgets can lend them.
    pub(crate) fn connection_bytes_max(&self) -> usize {
        self.connection_bytes + self.lender_bytes / 100 * LENT_PERCENT_MAX
    }

    /// Sizes the budgets for connections that take `bytes`.
    pub(crate) fn lend_to_connections(&self, bytes: usize) {
        let lent = bytes.saturating_sub(self.connection_bytes);
        let percent = (100 * lent)
            .div_ceil(self.lender_bytes.max(1))
            .min(LENT_PERCENT_MAX);
        if self.lent_percent.replace(percent) != percent {
            for (budget, bytes) in &*self.budgets.borrow() {
                budget
                    .upgrade()
                    .inspect(|it| it.set_reduced_limit(self.rest_of(*bytes), *bytes));
            }
        }
    }

    fn rest_of(&self, bytes: usize) -> usize {
        bytes - bytes / 100 * self.lent_percent.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_give_up_what_connections_take_beyond_their_share_and_get_it_back() {
        let memory = Memory::new(&Options::default());
        let (own, all) = (memory.connection_bytes, memory.lender_bytes);
        let budget = memory.budget(1000);
        for (bytes, limit) in [
            (own, 1000),
            (own + all / 2, 500),
            (own + all, 250),
            (0, 1000),
        ] {
            memory.lend_to_connections(bytes);
            assert_eq!(
                (budget.limit(), memory.budget(1000).limit()),
                (limit, limit)
            );
        }
    }
}
