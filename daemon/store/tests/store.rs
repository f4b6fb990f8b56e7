use std::time::{Duration, Instant};

use kvlodge_cache::{Alias, Provenance, Tenant};
use kvlodge_store::{
    Account, Batch, Draft, Holdings, Json, MAX_REPLICA_BYTES, MAX_TENANT_BYTES, Part, Policy, Query, Salt, Store,
    Terms, is_id_of, new_id,
};
use serde_json::value::to_raw_value;

const SALT: Salt = [1; 32];
const OWNER: Alias = [2; 16];
const MIB: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);

fn policy(ttl: Option<Duration>) -> Policy {
    Policy { unlisted: Some(Terms { salt: SALT, ttl }), ..Policy::default() }
}

fn store(ttl: Option<Duration>) -> (Store, Instant) {
    let store = Store::default();
    let now = Instant::now();
    store.set_policy(policy(ttl), now);
    (store, now)
}

fn account(name: &str) -> Account {
    Account::new(&Tenant::Unlisted(name.into()), &SALT)
}

fn json(text: &str) -> Json {
    to_raw_value(text).unwrap().into()
}

/// Its output is its id.
fn response(tenant: &str, id: &str, input: &[Json]) -> Batch {
    let provenance = Provenance { tenant: [1; 16], owner: OWNER, arrived: 1 };
    Draft::new(id.into(), account(tenant), provenance, input.to_vec()).finish(vec![json(id)], json(id))
}

fn find(store: &Store, tenant: &str, id: &str, part: Part, now: Instant) -> Option<Vec<Json>> {
    store
        .find(&Query { account: account(tenant), ids: [id.to_owned()].into(), part }, now)
        .remove(id)
        .map(|excerpt| excerpt.items)
}

fn has(store: &Store, tenant: &str, id: &str, now: Instant) -> bool {
    find(store, tenant, id, Part::Object, now).is_some()
}

fn conversation(store: &Store, id: &str, now: Instant) -> Option<Vec<Json>> {
    find(store, "a", id, Part::Conversation { owner: OWNER }, now)
}

fn texts(items: &[Json]) -> Vec<&str> {
    items.iter().map(|item| item.get()).collect()
}

fn sent(from: &Store, now: Instant) -> Batch {
    let text = serde_json::to_string(&from.export(&account("a"), now).unwrap()).unwrap();
    assert!(text.len() <= from.holdings(&account("a")).bytes);
    serde_json::from_str(&text).unwrap()
}

#[test]
fn a_turn_costs_what_it_adds_and_outlives_the_turns_before_it() {
    let (first, now) = store(None);
    let mut history = Vec::new();
    for turn in 0..200 {
        history.push(json(&"question ".repeat(1000)));
        assert!(first.insert(response("a", &turn.to_string(), &history), now, |_| false));
        history.push(json(&turn.to_string()));
    }
    let holdings = first.holdings(&account("a"));
    assert!(holdings.responses == 200 && holdings.bytes < 200 * 11_000, "{holdings:?}");

    let (second, _) = store(None);
    assert!(second.insert(sent(&first, now), now, |_| false));
    assert_eq!(second.holdings(&account("a")), holdings);
    for turn in 0..199 {
        assert!(second.delete(&account("a"), &turn.to_string(), now));
    }
    assert_eq!(texts(&conversation(&second, "199", now).unwrap()), texts(&history));
    assert!(second.delete(&account("a"), "199", now));
    second.sweep(now + MINUTE);
    assert_eq!(second.holdings(&account("a")), Holdings::default());
}

#[test]
fn a_tenant_at_its_limit_loses_its_own_least_recently_used() {
    let (store, start) = store(None);
    store.insert(response("b", "modest", &[]), start, |_| false);
    let large = json(&"x".repeat(MIB));
    let mut now = start;
    for number in 0..300 {
        now += Duration::from_secs(1);
        let id = number.to_string();
        store.insert(response("a", &id, &[json(&id), large.clone()]), now, |_| false);
        assert!(conversation(&store, "0", now).is_some());
        assert!(store.holdings(&account("a")).bytes <= MAX_TENANT_BYTES);
    }
    assert_eq!(["269", "270", "299"].map(|id| has(&store, "a", id, now)), [false, true, true]);
    assert!(has(&store, "b", "modest", now));

    assert!(!store.insert(response("a", "too large", &vec![large; 32]), now, |_| false));
    assert_eq!(store.holdings(&account("a")).responses, 31);
}

#[test]
fn a_full_replica_takes_from_whoever_holds_most() {
    let (store, now) = store(None);
    let large = json(&"x".repeat(MIB));
    let tenants = Vec::from_iter((0..10).map(|number| number.to_string()));
    for (tenant, count) in tenants.iter().zip([3].into_iter().chain([31; 9])) {
        for id in (0..count).map(|number| number.to_string()) {
            store.insert(response(tenant, &id, &[json(&id), large.clone()]), now, |_| false);
        }
    }
    let holdings: Vec<_> = tenants.iter().map(|tenant| store.holdings(&account(tenant))).collect();
    assert!(holdings.iter().map(|one| one.bytes).sum::<usize>() <= MAX_REPLICA_BYTES);
    assert_eq!(holdings[0].responses, 3);
    assert!(holdings[1..].iter().all(|one| (27..=29).contains(&one.responses)), "{holdings:?}");
}

#[test]
fn a_ttl_counts_from_the_last_use_also_across_a_handover_and_an_edit() {
    let (first, start) = store(Some(10 * MINUTE));
    let at = |minutes| start + minutes * MINUTE;
    for id in ["continued", "read"] {
        first.insert(response("a", id, &[]), start, |_| false);
    }
    assert!(conversation(&first, "continued", at(5)).is_some() && has(&first, "a", "read", at(5)));

    let (second, _) = store(Some(10 * MINUTE));
    second.insert(sent(&first, at(9)), at(9), |_| false);
    let kept = |store, minutes| ["continued", "read"].map(|id| has(store, "a", id, at(minutes)));
    assert_eq!([9, 14, 15].map(|minutes| kept(&second, minutes)), [[true, true], [true, false], [false, false]]);

    first.set_policy(policy(None), at(12));
    assert_eq!(kept(&first, 100), [true, false]);
}

#[test]
fn a_handover_in_flight_brings_back_nothing_that_was_deleted_or_has_another_salt() {
    let (first, now) = store(None);
    first.insert(response("a", "deleted", &[json("a secret")]), now, |_| false);
    first.insert(response("a", "kept", &[]), now, |_| false);

    let (second, _) = store(None);
    assert!(!second.delete(&account("a"), "deleted", now));
    second.insert(sent(&first, now), now, |_| false);
    assert_eq!(["deleted", "kept"].map(|id| has(&second, "a", id, now)), [false, true]);
    assert!(!serde_json::to_string(&sent(&second, now)).unwrap().contains("a secret"));

    second.set_policy(Policy { unlisted: Some(Terms { salt: [2; 32], ttl: None }), ..Policy::default() }, now);
    assert!(!second.insert(sent(&first, now), now, |_| false));
    second.set_policy(policy(None), now);
    assert!(!has(&second, "a", "kept", now));
}

#[test]
fn a_handover_in_flight_leaves_nothing_of_what_was_forgotten() {
    let (first, now) = store(None);
    first.insert(response("a", "forgotten", &[json("a secret")]), now, |_| false);
    let (second, _) = store(None);
    assert!(second.insert(sent(&first, now), now, |provenance| provenance.owner == OWNER));
    assert_eq!(second.holdings(&account("a")), Holdings::default());
}

#[test]
fn an_id_tells_its_model() {
    let id = new_id("org/a model");
    assert!(is_id_of("org/a model", &id) && !is_id_of("other", &id) && id != new_id("org/a model"));
    assert!(id.len() == 53 && id.strip_prefix("resp_").is_some_and(|rest| hex::decode(rest).is_ok()), "{id}");
}
