//! The groups whose commits are being deleted in steps. Nobody joins them meanwhile, so what was checked
//! before the first step holds for the last.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use millrace_runtime::Broadcast;

#[derive(Default)]
pub(super) struct Deletions(RefCell<BTreeMap<String, Weak<Deletion>>>);

/// Keeps joins waiting until it is dropped.
pub(super) struct Deletion {
    all: Rc<Deletions>,
    group: String,
    ended: Rc<Broadcast>,
}

impl Deletions {
    pub fn begin(self: &Rc<Self>, group: &str) -> Rc<Deletion> {
        self.of(group).unwrap_or_else(|| {
            let new = Rc::new(Deletion {
                all: self.clone(),
                group: group.into(),
                ended: Rc::default(),
            });
            self.0
                .borrow_mut()
                .insert(group.into(), Rc::downgrade(&new));
            new
        })
    }

    /// Raised at the end of the group's deletions, if it has any.
    pub fn end_of(&self, group: &str) -> Option<Rc<Broadcast>> {
        self.of(group).map(|it| it.ended.clone())
    }

    fn of(&self, group: &str) -> Option<Rc<Deletion>> {
        self.0.borrow().get(group)?.upgrade()
    }
}

impl Drop for Deletion {
    fn drop(&mut self) {
        self.all.0.borrow_mut().remove(&self.group);
        self.ended.raise();
    }
}
