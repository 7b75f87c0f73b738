//! `millrace quota`.

use std::io::{self, Write};
use std::sync::Arc;

use bytesize::ByteSize;
use millrace_client::{QuotaDescription, QuotaEntity, QuotaKey};

use super::connect::ClientArgs;
use super::output::{Outcome, Output, json_line, printable, printing, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Set quotas of a user, a client id or both. Each holds on every node by itself
    Set {
        #[command(flatten)]
        entity: Entity,
        #[command(flatten)]
        rates: Rates,
    },
    /// Remove quotas, so that the next that match apply
    Remove {
        #[command(flatten)]
        entity: Entity,
        /// Such as producer_byte_rate [default: all]
        #[arg(value_name = "QUOTA")]
        keys: Vec<QuotaKey>,
    },
    /// List the quotas
    List,
}

/// Every client command has `--user`, for its own login.
#[derive(Debug, clap::Args)]
#[group(required = true)]
struct Entity {
    /// For this user
    #[arg(long, value_name = "NAME")]
    for_user: Option<String>,
    /// For each user that has none of its own
    #[arg(long, conflicts_with = "for_user")]
    default_user: bool,
    /// For Kafka clients with this client.id
    #[arg(long, value_name = "ID")]
    for_client_id: Option<String>,
    /// For each client id that has none of its own
    #[arg(long, conflicts_with = "for_client_id")]
    default_client_id: bool,
}

impl From<Entity> for QuotaEntity {
    fn from(entity: Entity) -> Self {
        let name = |name: Option<String>, is_default: bool| {
            (name.as_deref().or(is_default.then_some(Self::DEFAULT))).map(Arc::from)
        };
        Self {
            user: name(entity.for_user, entity.default_user),
            client_id: name(entity.for_client_id, entity.default_client_id),
        }
    }
}

#[derive(Debug, clap::Args)]
#[group(required = true)]
struct Rates {
    /// For writing: 10MiB/s, say
    #[arg(long, value_name = "RATE")]
    producer_byte_rate: Option<String>,
    /// For reading
    #[arg(long, value_name = "RATE")]
    consumer_byte_rate: Option<String>,
    /// The time that requests run, in percent of one core
    #[arg(long, value_name = "PERCENT")]
    request_percentage: Option<String>,
    /// Partitions created or deleted in a second
    #[arg(long, value_name = "NUMBER")]
    controller_mutation_rate: Option<String>,
}

impl Rates {
    fn given(&self) -> Vec<(QuotaKey, &str)> {
        let all = [
            (QuotaKey::ProducerByteRate, &self.producer_byte_rate),
            (QuotaKey::ConsumerByteRate, &self.consumer_byte_rate),
            (QuotaKey::RequestPercentage, &self.request_percentage),
            (
                QuotaKey::ControllerMutationRate,
                &self.controller_mutation_rate,
            ),
        ];
        Vec::from_iter((all.into_iter()).filter_map(|(key, value)| Some((key, value.as_deref()?))))
    }
}

pub fn run(args: Args) -> Outcome {
    let (client, json) = (args.client.connect()?, args.client.json);
    let (entity, done) = match args.action {
        Action::List => {
            let quotas = client.list_quotas()?;
            return printing(|out| Ok(list(out, &quotas, json)?));
        }
        Action::Set { entity, rates } => {
            let entity = entity.into();
            client.set_quotas(&entity, &rates.given())?;
            (entity, "set")
        }
        Action::Remove { entity, keys } => {
            let entity = entity.into();
            let keys = if keys.is_empty() {
                &QuotaKey::ALL[..]
            } else {
                &keys
            };
            client.remove_quotas(&entity, keys)?;
            (entity, "removed")
        }
    };
    printing(|out| match json {
        true => Ok(json_line(out, &entity)?),
        false => Ok(writeln!(out, "{done} quotas of {entity}")?),
    })
}

fn list(out: &mut Output, quotas: &[QuotaDescription], json: bool) -> io::Result<()> {
    if json {
        return quotas.iter().try_for_each(|quota| json_line(out, quota));
    }
    let rows = quotas.iter().map(|QuotaDescription { entity, rates }| {
        let name = |name: &Option<Arc<str>>| name.as_deref().map_or("-".into(), printable);
        let [write, read, time, mutations] =
            QuotaKey::ALL.map(|key| match (key, rates.get(&key)) {
                (_, None) => "-".into(),
                (QuotaKey::RequestPercentage, Some(percent)) => format!("{percent}%"),
                (QuotaKey::ControllerMutationRate, Some(count)) => format!("{count}/s"),
                (_, Some(bytes)) => format!("{}/s", ByteSize(*bytes as u64)),
            });
        [
            name(&entity.user),
            name(&entity.client_id),
            write,
            read,
            time,
            mutations,
        ]
    });
    let titles = [
        "USER",
        "CLIENT ID",
        "WRITE",
        "READ",
        "REQUESTS",
        "MUTATIONS",
    ];
    table(out, titles, rows)
}
