//! What the audit log says of a caller's denials and changes.

use std::fmt::Display;

use millrace_state::{Error, Outcome};

use super::audit::{AUDIT_TARGET, Kind};
use super::scope::Scope;

const NAME_BYTES_MAX: usize = 256;

/// As much of a name as is logged, or repeated in a refusal.
pub(super) fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(NAME_BYTES_MAX)]
}

impl Scope {
    /// Calls `log` with the user and its address, if the line is to be logged.
    fn audit(&self, kind: Kind, log: impl FnOnce(Option<&str>, &str)) {
        let user = self.principal().name;
        if self.router.options.has_audit_log
            && self.has_authentication()
            && (self.shared.audit).admits(user.clone(), kind, self.router.host.now())
        {
            let from = self.address.map(|address| address.to_string());
            log(user.as_deref(), from.as_deref().unwrap_or("embedded"));
        }
    }

    pub(super) fn log_denial(&self, operation: &str, resource: &str, name: Option<&str>) {
        self.audit(Kind::Denial, |user, from| {
            let name = name.map(shortened);
            tracing::warn!(target: AUDIT_TARGET, user, from, operation, resource, name, "denied");
        });
    }

    /// Logs a change to the thing with this name, unless `result` says that it was not made.
    /// `detail` must hold no secret.
    pub(super) fn audit_change<T>(
        &self,
        action: &str,
        name: &str,
        detail: impl Display,
        result: &Result<T, Error>,
    ) {
        let outcome = match result {
            Ok(_) => "done",
            Err(error) if error.outcome() == Outcome::Unknown => "unknown",
            Err(_) => return,
        };
        self.audit(Kind::Change, |user, from| {
            let (name, detail) = (shortened(name), detail.to_string());
            let detail = &detail[..detail.floor_char_boundary(8 * NAME_BYTES_MAX)];
            let detail = Some(detail).filter(|it| !it.is_empty());
            tracing::info!(target: AUDIT_TARGET, user, from, action, name, detail, outcome, "changed");
        });
    }
}
