//! What a request needs of its caller.

use millrace_model::Permission;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub(super) permissions: &'static [Permission],
    pub is_served_while_fenced: bool,
}

impl Access {
    /// All of these permissions. Everybody has them while authentication is off.
    pub(super) const fn needs(permissions: &'static [Permission]) -> Self {
        Self {
            permissions,
            is_served_while_fenced: false,
        }
    }

    /// Other requests are refused until the node has had the current users and policies. This is
    /// for those by which a node that is cut off says so.
    pub(super) const fn even_while_fenced(self) -> Self {
        Self {
            is_served_while_fenced: true,
            ..self
        }
    }
}
