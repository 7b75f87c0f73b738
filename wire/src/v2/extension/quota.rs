//! The reply to LIST_QUOTAS.

use std::collections::BTreeMap;

use millrace_model::quota::{QuotaEntity, QuotaKey};
use serde::{Deserialize, Serialize};

/// The quotas of one user, client id, or pair of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuotaDescription {
    /// Whom they are for.
    #[serde(flatten)]
    pub entity: QuotaEntity,
    /// Those that are set.
    pub rates: BTreeMap<QuotaKey, f64>,
}

/// Every entity that has quotas.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaList {
    /// In the order of their users, and then of their client ids.
    pub quotas: Vec<QuotaDescription>,
}
