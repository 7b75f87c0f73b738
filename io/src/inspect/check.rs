//! Verifies a lane without changing it.

use super::repairer::Repairer;
use super::replay::load_and_replay;
use super::report::Report;
use super::target::Target;
use crate::error::OpenError;

/// Verifies every file, and changes none. `repairer` is left with the state that a repair would keep.
///
/// # Errors
/// Damage is an error only if both copies of the manifest have it.
pub async fn check(target: &Target, repairer: &dyn Repairer) -> Result<Report, OpenError> {
    let dir = target.open_dir();
    let mut inspection = load_and_replay(&dir, repairer).await?;
    for segment in inspection.manifest.segments.clone() {
        inspection.examine(&segment).await?;
    }
    inspection.report().await
}
