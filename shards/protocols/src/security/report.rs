//! How the stop of a component went.

use std::time::Duration;

/// How one part of a shutdown went.
#[derive(Clone, Debug)]
pub struct ComponentReport {
    pub component: String,
    pub elapsed: Duration,
    /// Empty if it finished.
    pub unfinished: Vec<String>,
}
