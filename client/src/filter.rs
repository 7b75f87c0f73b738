//! Which records a reader asks the broker for.

/// A filter that the broker applies. The default passes every record; with
/// both parts, a record must pass both. A bad one gets `invalid_filter`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// The tags of which a record must have one, such as `A||B`.
    pub tags: Option<String>,
    /// An SQL92 condition on its headers, such as `region = 'eu' AND amount > 100`.
    pub sql: Option<String>,
}

impl Filter {
    /// Passes the records that have one of these tags.
    pub fn tags(tags: impl Into<String>) -> Self {
        Self {
            tags: Some(tags.into()),
            sql: None,
        }
    }

    /// Passes the records for which this condition is true.
    pub fn sql(condition: impl Into<String>) -> Self {
        Self {
            tags: None,
            sql: Some(condition.into()),
        }
    }
}
