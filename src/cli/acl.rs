//! `millrace acl`.

use std::io::{self, Write};

use millrace_client::AclFilter;
use millrace_model::acl::{Acl, AclOperation, CLUSTER_NAME, EVERY, Effect, Hosts, ResourceType};
use serde_json::json;

use super::connect::ClientArgs;
use super::output::{Outcome, Output, json_line, printable, printing, table};

/// `--user` is whom an ACL is about, so the login's option has another name here.
#[derive(Debug, clap::Args)]
#[command(mut_arg("user", |login| login.long("login")))]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Allow or deny a user operations on a topic, a group, a transactional id or the cluster
    #[command(mut_arg("subject", |it| it.required(true)))]
    #[command(mut_group("Resource", |it| it.required(true)))]
    #[command(mut_group("Effects", |it| it.required(true)))]
    Add(Selection),
    /// Remove a user's ACLs: all of them, or those on exactly this resource and of these operations
    #[command(mut_arg("subject", |it| it.required(true)))]
    Remove(Selection),
    /// List ACLs. With a resource, those that apply to it
    List(Selection),
}

#[derive(Debug, clap::Args)]
struct Selection {
    /// Whom it is about, or * for every user
    #[arg(long = "user", alias = "for-user", value_name = "NAME")]
    subject: Option<String>,
    #[command(flatten)]
    resource: Resource,
    /// Every name that begins with the one given
    #[arg(long, requires = "Resource", conflicts_with = "cluster")]
    prefix: bool,
    #[command(flatten)]
    effects: Effects,
    /// Where the user connects from: an IP address, a range such as 10.1.0.0/16, or *
    #[arg(long, value_name = "HOST")]
    host: Option<Hosts>,
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
struct Resource {
    /// A topic, or * for all
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// A consumer group or queue group, or * for all
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// A transactional id or the producer group of half messages, or * for all
    #[arg(long, value_name = "NAME")]
    transactional_id: Option<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
}

#[derive(Debug, clap::Args)]
struct Effects {
    /// Of read, write, create, delete, alter, describe, describe-configs and alter-configs; or all
    #[arg(long, value_name = "OPERATIONS", value_delimiter = ',')]
    allow: Vec<AclOperation>,
    /// As --allow. A denial wins over every allowance
    #[arg(long, value_name = "OPERATIONS", value_delimiter = ',')]
    deny: Vec<AclOperation>,
}

impl Selection {
    fn resource(&self) -> Option<(ResourceType, &str)> {
        let given = &self.resource;
        let names = [
            given.topic.as_deref(),
            given.group.as_deref(),
            given.cluster.then_some(CLUSTER_NAME),
            given.transactional_id.as_deref(),
        ];
        (ResourceType::ALL.into_iter().zip(names)).find_map(|(resource, it)| Some((resource, it?)))
    }

    fn effects(&self) -> impl Iterator<Item = (Effect, AclOperation)> {
        // Denials come first, so that no allowance is ever in force without them.
        let denied = self.effects.deny.iter().map(|it| (Effect::Deny, *it));
        denied.chain(self.effects.allow.iter().map(|it| (Effect::Allow, *it)))
    }

    /// Refuses what the broker would store, as Kafka does, but could never apply.
    fn acls(&self) -> Result<Vec<Acl>, String> {
        let (user, (resource, name)) =
            (self.subject.as_ref().zip(self.resource())).expect("both are required options");
        if name != EVERY && name.ends_with('*') {
            return Err("* counts only by itself; leave it out, and give --prefix".into());
        }
        let acl = |(effect, operation)| {
            let known = resource.operations();
            if operation != AclOperation::All && !known.has(operation) {
                let known = Vec::from_iter(known.iter().map(AclOperation::name)).join(", ");
                return Err(format!(
                    "a {resource} has no operation {operation}, only {known}"
                ));
            }
            Ok(Acl {
                prefix: self.prefix,
                host: self.host.unwrap_or_default(),
                effect,
                ..Acl::allow(user, operation, resource, name)
            })
        };
        self.effects().map(acl).collect()
    }

    fn filter(&self) -> AclFilter {
        let mut filter = AclFilter::default();
        filter.user = self.subject.clone();
        filter.resource = self.resource().map(|(resource, _)| resource);
        filter.name = self.resource().map(|(_, name)| name.into());
        filter
    }

    /// For an ACL that has passed [`Selection::filter`].
    fn selects(&self, acl: &Acl, is_exact: bool) -> bool {
        let is_same = |(_, name)| (&*acl.name, acl.prefix) == (name, self.prefix);
        let has_effects = self.effects().next().is_some();
        (!is_exact || self.resource().is_none_or(is_same))
            && self.host.is_none_or(|host| host == acl.host)
            && (!has_effects || self.effects().any(|it| it == (acl.effect, acl.operation)))
    }
}

pub fn run(args: Args) -> Outcome {
    let (client, json) = (|| args.client.connect(), args.client.json);
    let (done, acls) = match &args.action {
        Action::Add(selection) => {
            let acls = selection.acls()?;
            client()?.add_acls(&acls)?;
            ("added", acls)
        }
        Action::Remove(selection) => {
            let client = client()?;
            let mut acls = client.list_acls(&selection.filter())?;
            acls.retain(|acl| selection.selects(acl, true));
            if acls.is_empty() {
                return Err("no ACL is exactly that; see `millrace acl list --user NAME`".into());
            }
            acls.sort_by_key(|acl| acl.effect);
            client.remove_acls(&acls)?;
            ("removed", acls)
        }
        Action::List(selection) => {
            let mut acls = client()?.list_acls(&selection.filter())?;
            acls.retain(|acl| selection.selects(acl, selection.prefix));
            return printing(|out| Ok(list(out, &acls, json)?));
        }
    };
    let report = |out: &mut Output, acl| match json {
        true => json_line(out, &json!({ done: acl })),
        false => writeln!(out, "{done}: {acl}"),
    };
    printing(|out| Ok(acls.iter().try_for_each(|acl: &Acl| report(out, acl))?))
}

fn list(out: &mut Output, acls: &[Acl], json: bool) -> io::Result<()> {
    if json {
        return acls.iter().try_for_each(|acl| json_line(out, acl));
    }
    let rows = acls.iter().map(|acl| {
        [
            acl.resource.to_string(),
            printable(&acl.name).to_string(),
            if acl.prefix { "prefix" } else { "literal" }.into(),
            acl.user.to_string(),
            acl.host.to_string(),
            acl.effect.to_string(),
            acl.operation.to_string(),
        ]
    });
    let titles = [
        "RESOURCE",
        "NAME",
        "PATTERN",
        "USER",
        "HOST",
        "EFFECT",
        "OPERATION",
    ];
    table(out, titles, rows)
}
