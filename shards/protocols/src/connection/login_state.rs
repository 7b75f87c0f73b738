//! What a connection knows of its login.

use std::cell::Cell;
use std::time::Duration;

use millrace_runtime::Signal;

use crate::security::Nameless;

/// What a connection knows of its login, beyond the name. It moves between shards.
#[derive(Clone, Copy, Default)]
pub(super) struct LoginTerms {
    /// On the clock that the node's shards share.
    expires_at: Option<Duration>,
    /// Why the certificate that the client showed gave it no name.
    nameless: Option<Nameless>,
    is_by_certificate: bool,
    is_by_signature: bool,
}

pub(super) struct LoginState {
    pub(super) expires_at: Cell<Option<Duration>>,
    pub(super) nameless: Cell<Option<Nameless>>,
    pub(super) is_by_certificate: Cell<bool>,
    pub(super) is_by_signature: Cell<bool>,
    pub(super) expiry_changed: Signal,
}

impl LoginState {
    pub fn new(terms: LoginTerms) -> Self {
        let state = Self {
            expires_at: Cell::new(None),
            nameless: Cell::new(terms.nameless),
            is_by_certificate: Cell::new(terms.is_by_certificate),
            is_by_signature: Cell::new(terms.is_by_signature),
            expiry_changed: Signal::default(),
        };
        state.set_expiry(terms.expires_at);
        state
    }

    pub fn terms(&self) -> LoginTerms {
        LoginTerms {
            expires_at: self.expires_at.get(),
            nameless: self.nameless.get(),
            is_by_certificate: self.is_by_certificate.get(),
            is_by_signature: self.is_by_signature.get(),
        }
    }

    pub fn set_expiry(&self, at: Option<Duration>) {
        if self.expires_at.replace(at) != at {
            self.expiry_changed.raise();
        }
    }
}
