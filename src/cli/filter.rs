//! The options of the commands that read through a filter.

use millrace_client::Filter;

#[derive(Debug, clap::Args)]
pub struct FilterArgs {
    /// Only records with one of these tags, such as 'A||B'
    #[arg(long, value_parser = parse_tags)]
    tags: Option<String>,
    /// Only records whose headers meet this SQL92 condition, such as "amount > 100"
    #[arg(long = "where", value_name = "SQL", value_parser = parse_sql, allow_hyphen_values = true)]
    sql: Option<String>,
}

impl FilterArgs {
    pub fn filter(&self) -> Filter {
        Filter {
            tags: self.tags.clone(),
            sql: self.sql.clone(),
        }
    }
}

// Checked here too, since a command that finds nothing to read never sends its filter.
fn parse_tags(text: &str) -> Result<String, millrace_state::Error> {
    millrace_state::filter::Filter::parse(Some(text), None).map(|_| text.to_owned())
}

fn parse_sql(text: &str) -> Result<String, millrace_state::Error> {
    millrace_state::filter::Filter::parse(None, Some(text)).map(|_| text.to_owned())
}
