use std::sync::Arc;

use super::*;
use crate::catalog::CatalogEntry;
use crate::cluster::Cluster;
use crate::{Catalog, Error, NodeId, Operation};

pub(super) fn user(name: &str, permissions: &str) -> Arc<User> {
    let keys = ScramKeys {
        stored: b"stored key".into(),
        server: b"server key".into(),
    };
    let credential = Some(Credential {
        salt: vec![0; 16],
        iterations: 1,
        keys,
    });
    Arc::new(User {
        name: name.into(),
        permissions: Permissions::parse(permissions.split(',')).unwrap(),
        quotas: Quotas::default(),
        secret: Secret {
            sha256: credential.clone(),
            sha512: credential,
            signing: None,
        },
        generation: 0,
    })
}

pub(super) fn define(
    catalog: &mut Catalog,
    name: &str,
    source: Option<&str>,
    readers: Option<&str>,
) {
    let mut definition = catalog.new_definition(name);
    definition.dead_letters_of = source.map(|source| (source.into(), "group".into()));
    if let Some(readers) = readers {
        Arc::make_mut(&mut definition.given).insert("auth_policy".into(), "acl".into());
        Arc::make_mut(&mut definition.given).insert("read_acl".into(), readers.into());
    }
    catalog.apply(CatalogEntry::Define(definition)).unwrap();
    catalog.apply(CatalogEntry::Confirm).unwrap();
}

#[test]
fn no_sequence_of_commands_leaves_users_without_an_administrator() {
    let (mut users, mut rng) = (Users::default(), fastrand::Rng::with_seed(1));
    let mut refusals = 0;
    for _ in 0..2000 {
        let name = rng.choice(["a", "b", "c"]).unwrap();
        let other = user(name, rng.choice(["*", "admin", "group"]).unwrap());
        let amend = |amendment| UserChange::Amend(name.into(), vec![amendment]);
        let change = match rng.u8(..4) {
            0 => UserChange::Add(other),
            1 => UserChange::Remove(name.into()),
            2 => amend(UserEdit::Permissions(other.permissions)),
            _ => amend(UserEdit::Revoke(other.permissions)),
        };
        let had_users = !users.is_empty();
        match users.plan(change) {
            Ok(entry) => users.apply(entry),
            Err(error) => refusals += usize::from(error == Error::Access(AccessError::NoAdmin)),
        }
        let is_admin = |it: &Arc<User>| it.permissions.iter().any(|it| it.name() == "admin");
        assert!(users.list().iter().any(is_admin) || (users.is_empty() && !had_users));
    }
    assert!(refusals > 100);
}

#[test]
fn no_change_of_credentials_leaves_an_administrator_who_cannot_log_in() {
    for external in [
        ExternalLogins::Off,
        ExternalLogins::Nameless,
        ExternalLogins::On,
    ] {
        let mut users = Users::default().with_external(external);
        let (mut rng, mut without_token) = (fastrand::Rng::with_seed(2), 0);
        for generation in 1..2000 {
            let name = rng.choice(["a", "b"]).unwrap();
            let mut new = User::clone(&user(name, rng.choice(["admin", "group"]).unwrap()));
            let hash = rng.choice([Hash::Sha256, Hash::Sha512]).unwrap();
            let credential = new.secret.get(hash).cloned().filter(|_| rng.u8(..3) == 0);
            let change = match rng.u8(..6) {
                0 => UserChange::Add(new.into()),
                1 => {
                    new.secret = Secret::default();
                    UserChange::Add(new.into())
                }
                2 => UserChange::Remove(name.into()),
                _ => UserChange::SetCredentials {
                    name: name.into(),
                    credentials: vec![(hash, credential)],
                    generation,
                },
            };
            let before = users.find(name).cloned();
            if let Ok(entry) = users.plan(change) {
                users.apply(entry);
            }
            // A login lasts for exactly as long as the credentials that it may have used.
            if let Some((before, after)) = before.zip(users.find(name)) {
                let lost = before
                    .secret
                    .iter()
                    .any(|(it, _)| after.secret.get(it).is_none());
                assert!(!lost || after.generation != before.generation);
                let gained = after.secret.iter().count() > before.secret.iter().count();
                assert!(!gained || after.generation == before.generation);
            }
            let mut admins = users.list();
            admins.retain(|it| it.permissions.iter().any(|it| it.name() == "admin"));
            assert!(users.is_empty() || !admins.is_empty());
            without_token +=
                usize::from(!admins.is_empty() && admins.iter().all(|it| !it.secret.has_token()));
        }
        assert_eq!(without_token > 0, external == ExternalLogins::On);
    }
}

#[test]
fn a_nodes_own_file_counts_before_what_any_node_registered() {
    let mut users = Users::default();
    users.apply(UserEntry::Configure(NodeId(1), vec![user("a", "group")]));
    users.apply(UserEntry::Configure(NodeId(2), vec![user("gone", "*")]));
    let seen = users.seen_from(NodeId(2), &Users::own([user("a", "admin")]));
    assert_eq!(seen.list(), [user("a", "admin")]);
    let refusal = seen.plan(UserChange::Remove("a".into())).unwrap_err();
    assert_eq!(refusal, AccessError::Configured.into());
}

#[test]
fn users_outlive_the_node_that_configured_them_and_a_checkpoint() {
    let mut catalog = Catalog::default();
    let configured = UserEntry::Configure(NodeId(4), vec![user("a", "*")]);
    let departure = CatalogEntry::Cluster(Cluster::default());
    for entry in [CatalogEntry::User(configured), departure] {
        catalog.apply(entry).unwrap();
        let mut restored = Catalog::default();
        (catalog.clone().into_chunks()).for_each(|chunk| restored.restore(&chunk).unwrap());
        assert_eq!(restored.users(), catalog.users());
        assert_eq!(restored.users().list(), [user("a", "*")]);
    }
    assert!(!catalog.users().is_configured("a"));
    assert!(format!("{:?}", user("a", "*")).contains("secret: <secret>"));
}

#[test]
fn dead_letters_admit_nobody_whom_their_source_bars_even_once_it_is_deleted() {
    let lists = [None, Some("a"), Some("a,b"), Some("*"), Some("")];
    let callers = [Some("a"), Some("b"), Some("c"), None];
    let admitted = |catalog: &Catalog, name| {
        let topic = catalog.topic(name).unwrap();
        callers.map(|caller| catalog.authorize(topic, Operation::Read, caller).is_ok())
    };
    for (source, own) in lists.into_iter().flat_map(|it| lists.map(|own| (it, own))) {
        let mut catalog = Catalog::default();
        define(&mut catalog, "jobs", None, source);
        define(&mut catalog, "alike", None, own);
        define(&mut catalog, "dead", Some("jobs"), own);
        define(&mut catalog, "deader", Some("dead"), None);
        let (one, other) = (admitted(&catalog, "jobs"), admitted(&catalog, "alike"));
        let expected: [bool; 4] = std::array::from_fn(|at| one[at] && other[at]);
        for name in ["jobs", "dead"] {
            assert_eq!(admitted(&catalog, "deader"), expected);
            let name = name.into();
            catalog.apply(CatalogEntry::Delete { name }).unwrap();
        }
        assert_eq!(admitted(&catalog, "deader"), expected);
    }
}
