//! What a caller remembers of its rights between requests.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use millrace_state::access::{Acls, Rights, User};

/// A caller's rights, with the user and the ACLs that they were worked out from.
pub(super) struct Known {
    pub(super) user: Option<Arc<User>>,
    pub(super) acls: Rc<Acls>,
    pub(super) rights: Rc<Rights>,
}

#[derive(Default)]
pub(super) struct RightsCache(pub(super) RefCell<Option<Known>>);
