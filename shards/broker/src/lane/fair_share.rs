//! Holds users to their part of one table's [`Reserve`]. Administrators are not held.

use std::cell::{Cell, RefCell};

use millrace_replication::cluster::Context;
use millrace_replication::limits::RESERVE_KEY;
use millrace_state::Error;
use millrace_state::access::Permission;
use millrace_state::producers::PairKey;
use millrace_state::reserve::{Addition, Reserve};

pub struct FairShare<K> {
    /// What the table holds, for refusals.
    contents: &'static str,
    reserve: RefCell<Reserve<K>>,
}

impl<K: Ord + Clone> FairShare<K> {
    pub fn new(contents: &'static str) -> Self {
        Self {
            contents,
            reserve: RefCell::default(),
        }
    }

    /// As [`FairShare::admit_growth`], for additions that stay or go whole.
    pub(crate) fn admit(
        &self,
        context: &Context,
        user: Option<&str>,
        addition: Addition<K>,
        is_there: impl Fn(&K) -> bool,
    ) -> Result<(), Error> {
        let left = |key: &K| if is_there(key) { usize::MAX } else { 0 };
        self.admit_growth(context, user, addition, left)
    }

    /// Refuses an addition that would leave other users too little. The table's own limit is for the
    /// caller to check, and so is counting a refusal. `None` is the broker, or anybody without users.
    pub(crate) fn admit_growth(
        &self,
        context: &Context,
        user: Option<&str>,
        addition: Addition<K>,
        left: impl Fn(&K) -> usize,
    ) -> Result<(), Error> {
        let is_administrator = |name: &str| {
            let catalog = context.catalog.borrow();
            let user = (context.options.users.find(name)).or_else(|| catalog.users().find(name));
            user.is_some_and(|user| user.permissions.meets(Permission::Admin))
        };
        let percent = context.options.reserve_percent;
        let Some(user) = user.filter(|_| addition.units > 0) else {
            return Ok(());
        };
        if addition.room.in_reserve(addition.units, percent) > 0 && is_administrator(user) {
            return Ok(());
        }
        let admitted = (self.reserve.borrow_mut()).admit(user, addition, percent, left);
        admitted.map_err(|held| Error::LimitExceeded {
            limit: format!(
                "the {} that this user may have within {RESERVE_KEY}",
                self.contents
            )
            .into(),
            maximum: held as u64,
        })
    }
}

/// Of a lane's producers, which both a number and the shard's memory limit.
pub struct ProducerShares {
    /// Whether the last check of those limits found either reserve in use. Appends look no further
    /// while it is not.
    pub is_crowded: Cell<bool>,
    pub count: FairShare<PairKey>,
    pub memory: FairShare<PairKey>,
}

impl Default for ProducerShares {
    fn default() -> Self {
        Self {
            is_crowded: Cell::new(false),
            count: FairShare::new("producers"),
            memory: FairShare::new("pairs of producer and partition"),
        }
    }
}
