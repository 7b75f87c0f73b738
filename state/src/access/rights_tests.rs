use std::net::IpAddr;

use millrace_model::acl::AclOperation::{self, *};
use millrace_model::acl::{Acl, CLUSTER_NAME, Effect, Hosts, ResourceType};

use super::tests::{define, user};
use super::*;
use crate::catalog::CatalogEntry;
use crate::{Catalog, Error, NodeId, Operation};
use ResourceType::{Cluster, Group, Topic, TransactionalId};

const ADDRESSES: [&str; 5] = [
    "10.1.2.3",
    "::ffff:10.1.2.3",
    "10.1.9.9",
    "10.2.0.1",
    "fd00::1",
];
/// Each with the places in [`ADDRESSES`] that it covers.
const HOSTS: [(&str, &[usize]); 6] = [
    ("*", &[0, 1, 2, 3, 4]),
    ("10.1.2.3", &[0, 1]),
    ("10.1.200.7/16", &[0, 1, 2]),
    ("0.0.0.0/0", &[0, 1, 2, 3]),
    ("fd00:0:0:0:0:0:0:1", &[4]),
    ("fd00::/16", &[4]),
];

fn subject(name: &str, permissions: &str, address: Option<IpAddr>) -> Subject {
    Subject {
        name: name.into(),
        permissions: Permissions::parse(permissions.split_terminator(',')).unwrap(),
        address,
    }
}

fn acls(all: impl IntoIterator<Item = Acl>) -> Acls {
    let mut acls = Acls::default();
    all.into_iter().for_each(|acl| acls.add(acl));
    acls
}

fn name(rng: &mut fastrand::Rng) -> String {
    String::from_iter((0..rng.usize(1..5)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()))
}

fn random_acl(rng: &mut fastrand::Rng) -> Acl {
    let is_wildcard = rng.u8(..12) == 0;
    Acl {
        resource: rng.choice([Topic, Group, TransactionalId]).unwrap(),
        name: if is_wildcard {
            "*".into()
        } else {
            name(rng).into()
        },
        prefix: !is_wildcard && rng.bool(),
        user: rng.choice(["ann", "bob", "*"]).unwrap().into(),
        host: rng.choice(HOSTS).unwrap().0.parse().unwrap(),
        operation: rng.choice(Vec::from_iter(AclOperation::all())).unwrap(),
        effect: [Effect::Deny, Effect::Allow][usize::from(rng.u8(..5) > 0)],
    }
}

/// Kafka's rule, as its manual words it.
fn is_allowed(
    all: &[Acl],
    at: usize,
    resource: ResourceType,
    name: &str,
    wanted: AclOperation,
) -> bool {
    let is_from = |acl: &Acl| {
        let is_its = |(text, _): &&(&str, _)| text.parse() == Ok(acl.host);
        HOSTS.iter().find(is_its).unwrap().1.contains(&at)
    };
    let applies = |acl: &&Acl| {
        acl.resource == resource && acl.covers(name) && &*acl.user != "bob" && is_from(acl)
    };
    let has = |effect, operations: &[AclOperation]| {
        let mut applying = all
            .iter()
            .filter(applies)
            .filter(|acl| acl.effect == effect);
        applying.any(|acl| {
            [All, wanted].contains(&acl.operation) || operations.contains(&acl.operation)
        })
    };
    let implying: &[_] = match wanted {
        Describe => &[Read, Write, Delete, Alter],
        DescribeConfigs => &[AlterConfigs],
        _ => &[],
    };
    !has(Effect::Deny, &[]) && has(Effect::Allow, implying)
}

#[test]
fn the_index_decides_as_a_scan_of_the_list_does_while_acls_come_and_go() {
    let mut verdicts = [0; 2];
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut stored, mut list) = (Acls::default(), Vec::<Acl>::new());
        for _ in 0..150 {
            if !list.is_empty() && rng.u8(..3) == 0 {
                let acl = list[rng.usize(..list.len())].clone();
                list.retain(|other| *other != acl);
                stored.remove(&acl);
            } else {
                list.push(random_acl(&mut rng));
                stored.add(list[list.len() - 1].clone());
            }
            let (at, name) = (rng.usize(..ADDRESSES.len()), name(&mut rng));
            let caller = subject("ann", "", ADDRESSES[at].parse().ok());
            let rights = Rights::new(&stored, Some(&caller));
            let prefix = &name[..name.floor_char_boundary(rng.usize(..=name.len()))];
            for resource in [Topic, Group, TransactionalId] {
                for wanted in AclOperation::all().skip(1) {
                    let expected = is_allowed(&list, at, resource, &name, wanted);
                    let found = rights.on(resource, &name).has(wanted);
                    assert_eq!(found, expected, "seed {seed}: {wanted} {resource} {name}");
                    assert!(
                        rights.on_some(resource).has(wanted) >= expected,
                        "seed {seed}"
                    );
                    assert!(
                        rights.under(resource, prefix).has(wanted) <= expected,
                        "seed {seed}"
                    );
                    verdicts[usize::from(found)] += 1;
                }
            }
        }
        list.iter().for_each(|acl| stored.remove(acl));
        assert_eq!(format!("{stored:?}"), format!("{:?}", Acls::default()));
    }
    assert!(verdicts.iter().all(|count| *count > 5_000), "{verdicts:?}");
}

#[test]
fn no_allowance_takes_anything_away() {
    let mut catalog = Catalog::default();
    define(&mut catalog, "a", None, Some("bob"));
    define(&mut catalog, "ab", Some("a"), None);
    define(&mut catalog, "b", None, Some("ann"));
    let powers = |acls: &Acls| {
        let rights = Rights::new(acls, Some(&subject("ann", "", None)));
        let of_topic = |topic: &std::sync::Arc<crate::Topic>| {
            let may = |operation| rights.may(&catalog, topic, operation);
            let sees = rights.may_describe(&catalog, topic);
            [may(Operation::Read), may(Operation::Write), sees]
        };
        Vec::from_iter(catalog.topics().flat_map(of_topic))
    };
    for seed in 0..100 {
        let (mut rng, mut stored) = (fastrand::Rng::with_seed(seed), Acls::default());
        for _ in 0..60 {
            let (acl, before) = (
                random_acl(&mut rng).from_host(Hosts::EVERY),
                powers(&stored),
            );
            stored.add(acl.clone());
            for (old, new) in before.into_iter().zip(powers(&stored)) {
                let is_right = if acl.effect == Effect::Allow {
                    new >= old
                } else {
                    new <= old
                };
                assert!(is_right, "seed {seed}: {acl}");
            }
        }
    }
}

#[test]
fn a_permission_gives_what_its_acls_give() {
    for permission in Permissions::parse(["*"]).unwrap().iter() {
        let permitted = subject("ann", permission.name(), None);
        let permitted = Rights::new(&Acls::default(), Some(&permitted));
        let listed = Rights::new(
            &acls(permission.acls("ann")),
            Some(&subject("ann", "", None)),
        );
        for resource in ResourceType::ALL {
            assert_eq!(permitted.on_some(resource), listed.on_some(resource));
            assert_eq!(
                permitted.on(resource, CLUSTER_NAME),
                listed.on(resource, CLUSTER_NAME)
            );
        }
    }
}

#[test]
fn an_administrator_reads_no_record_obeys_denials_on_topics_and_keeps_the_cluster() {
    let denials = [
        Acl::deny("*", All, Cluster, CLUSTER_NAME),
        Acl::deny("*", Delete, Topic, "prod.").prefixed(),
    ];
    let rights = Rights::new(&acls(denials), Some(&subject("root", "admin", None)));
    assert!(rights.is_administrator());
    assert!(rights.on(Topic, "test").has(Delete) && !rights.on(Topic, "prod.a").has(Delete));
    assert!(!rights.on_some(Topic).has(Read) && !rights.on_some(Topic).has(Write));
    assert!(!rights.on_some(Group).has(Describe));
}

#[test]
fn dead_letters_take_the_right_to_their_source_even_once_it_is_deleted() {
    let mut catalog = Catalog::default();
    define(&mut catalog, "jobs", None, None);
    define(&mut catalog, "dead", Some("jobs"), None);
    let may_read = |catalog: &Catalog, names: &[&str]| {
        let granted = acls(
            names
                .iter()
                .map(|name| Acl::allow("ann", Read, Topic, name)),
        );
        let rights = Rights::new(&granted, Some(&subject("ann", "", None)));
        rights.may(catalog, catalog.topic("dead").unwrap(), Operation::Read)
    };
    for _ in 0..2 {
        assert!(may_read(&catalog, &["jobs", "dead"]));
        assert!(!may_read(&catalog, &["jobs"]) && !may_read(&catalog, &["dead"]));
        let name = "jobs".into();
        catalog.apply(CatalogEntry::Delete { name }).unwrap();
    }
}

fn remove(catalog: &mut Catalog, acl: Acl) -> Result<(), Error> {
    let change = AclChange {
        added: Vec::new(),
        removed: vec![acl],
    };
    for entry in catalog.acls().plan(catalog.users(), change)? {
        let entry = CatalogEntry::decode(&entry.encode()).unwrap();
        catalog.apply(entry).unwrap();
    }
    Ok(())
}

#[test]
fn removing_one_acl_of_a_permission_keeps_the_rest_and_the_last_administrator() {
    let mut catalog = Catalog::default();
    for entry in [
        UserEntry::Put(user("root", "admin")),
        UserEntry::Put(user("ann", "topic.read,topic.write,group")),
        UserEntry::Configure(NodeId(1), vec![user("fixed", "group")]),
    ] {
        catalog.apply(CatalogEntry::User(entry)).unwrap();
    }
    remove(&mut catalog, Acl::allow("ann", DescribeConfigs, Topic, "*")).unwrap();
    let mut restored = Catalog::default();
    (catalog.clone().into_chunks()).for_each(|chunk| restored.restore(&chunk).unwrap());
    assert_eq!(restored.users().find("ann"), Some(&user("ann", "group")));
    let kept = [Read, Write].map(|operation| Acl::allow("ann", operation, Topic, "*"));
    assert!(restored.acls().iter().eq(&kept));

    let last = remove(&mut catalog, Acl::allow("root", All, Cluster, CLUSTER_NAME));
    assert_eq!(last, Err(AccessError::NoAdmin.into()));
    let fixed = remove(&mut catalog, Acl::allow("fixed", Read, Group, "*"));
    assert_eq!(fixed, Err(AccessError::Configured.into()));
}

#[test]
fn an_acl_that_could_apply_to_nothing_is_refused_without_its_text() {
    let long = "secret".repeat(200);
    for acl in [
        Acl::allow("secret name", Read, Topic, "t"),
        Acl::allow("", Read, Topic, "t"),
        Acl::allow("ann", Read, Topic, "secret*"),
        Acl::allow("ann", Read, Topic, "secret topic"),
        Acl::allow("ann", Read, Topic, "").prefixed(),
        Acl::allow("ann", Read, Group, "*").prefixed(),
        Acl::allow("ann", Read, Group, &long),
        Acl::allow("ann", Write, TransactionalId, ""),
        Acl::allow("ann", Alter, Cluster, "secret"),
    ] {
        let refusal = check_acl(&acl).unwrap_err().to_string();
        assert!(!refusal.contains("secret"), "{refusal}");
    }
    for host in [
        "",
        "example.com",
        "10.0.0.0/33",
        "10.*",
        "::ffff:10.0.0.0/104",
    ] {
        assert!(host.parse::<Hosts>().is_err(), "{host}");
    }
}
