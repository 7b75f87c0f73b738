//! What LIST_ACLS and CHANGE_ACLS carry.

use millrace_model::acl::Acl;
use serde::{Deserialize, Serialize};

/// The longest field `acls` of CHANGE_ACLS, so that parsing it is a short step.
pub const ACLS_TEXT_BYTES_MAX: usize = 64 << 10;

/// The reply to LIST_ACLS.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AclList {
    /// In the order of their resources.
    pub acls: Vec<Acl>,
}
