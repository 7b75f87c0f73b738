//! Which records a reader asks the broker for.

use millrace_wire::v2::RequestWriter;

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
    /// Writes both fields, so that even no filter is named.
    pub(crate) fn write_fields(&self, request: &mut RequestWriter<'_>) {
        request.field("tags", self.tags.as_deref().unwrap_or_default());
        request.field("where", self.sql.as_deref().unwrap_or_default());
    }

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
