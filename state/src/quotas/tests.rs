use super::*;
use crate::Catalog;
use crate::catalog::CatalogEntry;

const DEFAULT: &str = QuotaEntity::DEFAULT;

fn entity(user: Option<&str>, client_id: Option<&str>) -> QuotaEntity {
    QuotaEntity {
        user: user.map(Arc::from),
        client_id: client_id.map(Arc::from),
    }
}

fn setting(entity: QuotaEntity, key: QuotaKey, value: f64) -> QuotaChange {
    let rates = vec![(key, Some(Rate::new(value)))];
    QuotaChange { entity, rates }
}

#[test]
fn after_any_changes_a_client_has_the_first_quota_in_kafkas_order_and_so_after_a_checkpoint() {
    let order = [
        entity(Some("ann"), Some("app")),
        entity(Some("ann"), Some(DEFAULT)),
        entity(Some("ann"), None),
        entity(Some(DEFAULT), Some("app")),
        entity(Some(DEFAULT), Some(DEFAULT)),
        entity(Some(DEFAULT), None),
        entity(None, Some("app")),
        entity(None, Some(DEFAULT)),
    ];
    let others = [
        entity(Some("bob"), None),
        entity(Some("ann"), Some("other")),
        entity(None, Some("ann")),
    ];
    let (mut catalog, mut rng) = (Catalog::default(), fastrand::Rng::with_seed(1));
    let (users, mut model) = (Users::default(), BTreeMap::new());
    for value in 1..5000 {
        let entity = order.iter().chain(&others).nth(rng.usize(..11)).unwrap();
        let key = rng.choice(QuotaKey::ALL).unwrap();
        let rate = (rng.u8(..4) == 0).then_some(Rate::new(value.into()));
        model.insert((entity.clone(), key), rate);
        let change = QuotaChange {
            entity: entity.clone(),
            rates: vec![(key, rate)],
        };
        let (entry, _) = catalog.quotas().plan(&users, &change).unwrap();
        let stored = CatalogEntry::Quotas(vec![entry]).encode();
        (catalog.apply(CatalogEntry::decode(&stored).unwrap())).unwrap();

        let expected = QuotaKey::ALL.map(|key| {
            order.iter().find_map(|it| {
                Some(Match {
                    rate: (*model.get(&(it.clone(), key))?)?,
                    payer: QuotaEntity {
                        user: it.user.as_ref().map(|_| "ann".into()),
                        client_id: it.client_id.as_ref().map(|_| "app".into()),
                    },
                    is_for_any_client_id: it.client_id.as_deref() == Some(DEFAULT),
                })
            })
        });
        let mut restored = Catalog::default();
        for chunk in catalog.clone().into_chunks() {
            restored.restore(&chunk).unwrap();
        }
        assert_eq!(restored.quotas(), catalog.quotas());
        let found = restored.quotas().resolve(&users, &"ann".into(), "app");
        assert_eq!(found, expected);
    }
}

#[test]
fn a_value_that_is_no_rate_is_refused() {
    for key in QuotaKey::ALL {
        let check = |value| setting(QuotaEntity::user("ann"), key, value).check();
        for value in [0.0, -1.0, f64::NAN, f64::INFINITY] {
            assert!(check(value).is_err(), "{key:?} {value}");
        }
        assert_eq!(check(1.5).is_err(), key.is_byte_rate());
        assert_eq!(check(i64::MAX as f64), Ok(()));
    }
}

#[test]
fn a_full_table_takes_no_new_entity_and_still_changes_those_it_has() {
    let (mut quotas, users) = (ClientQuotas::default(), Users::default());
    let change = |number: usize| {
        let entity = QuotaEntity::client_id(&number.to_string());
        setting(entity, QuotaKey::RequestPercentage, 1.0)
    };
    for number in 0..ENTITIES_MAX {
        quotas.apply(quotas.plan(&users, &change(number)).unwrap().0);
    }
    let refusal = quotas.plan(&users, &change(ENTITIES_MAX));
    assert!(matches!(refusal, Err(Error::LimitExceeded { .. })));
    assert!(quotas.plan(&users, &change(0)).is_ok());
}
