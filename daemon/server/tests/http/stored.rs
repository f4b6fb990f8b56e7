//! Stored responses, on one replica and on several.

use std::env;

use kvlodge_tests::{Client, Daemon, Manifests, Response, Signal, eventually, merged};
use serde_json::{Value, json};

use crate::flags::small_model;
use crate::fleet::{fleet, until_heard};
use crate::{CHAT, PROGRAM, RESPONSES, chat};

const LOST: &str = "' not found.";

/// Its answer is one ordinary token.
fn request(input: impl Into<Value>, more: Value) -> Value {
    merged(json!({"input": input.into(), "max_output_tokens": 1, "temperature": 0, "logit_bias": {"1000": 100}}), more)
}

fn create(client: &Client, input: impl Into<Value>, more: Value) -> Value {
    client.post(RESPONSES, request(input, more)).ok()
}

fn after(response: &Value) -> Value {
    json!({"previous_response_id": response["id"]})
}

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn reference(response: &Value) -> Value {
    json!({"type": "item_reference", "id": response["output"][0]["id"]})
}

fn held(client: &Client) -> [u64; 2] {
    let own = client.get("/v1/cache").ok();
    ["stored_responses", "stored_response_bytes"].map(|key| own[key].as_u64().unwrap())
}

/// Checks that the response's prompt was exactly these items, by sending them to the replica that has its blocks.
#[track_caller]
fn assert_prompt(client: &Client, response: &Value, items: Value) {
    let tokens = response["usage"]["input_tokens"].as_u64().unwrap();
    let usage = create(client, items, json!({"store": false}))["usage"].take();
    assert_eq!([&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"]], [tokens, tokens - 1]);
}

#[track_caller]
fn assert_out_of_reach(client: &Client, response: &Value, more: Value) {
    let error = client.post(RESPONSES, merged(request("Hi", after(response)), more.clone())).refused(400, LOST);
    let error = &error["error"];
    assert_eq!([&error["code"], &error["param"]], ["previous_response_not_found", "previous_response_id"]);
    client.post(RESPONSES, request(json!([reference(response), user("Hi")]), more)).refused(404, LOST);
}

#[track_caller]
fn assert_lost(client: &Client, response: &Value) {
    client.get(&path(response)).refused(404, LOST);
    client.get(&format!("{}/input_items", path(response))).refused(404, LOST);
    assert_out_of_reach(client, response, json!({}));
    client.delete(&path(response)).refused(404, LOST);
}

#[test]
fn any_replica_continues_gets_and_deletes_a_response_and_a_stopping_one_passes_them_on() {
    let model = small_model();
    let mut manifests = Manifests::of_model(model.path(), 60, json!({"a": {}, "b": {}}));
    manifests.model["routing"] = json!({"forwarding": "Disabled"});
    let mut fleet = fleet(&manifests, 3);
    let [zero, one, two] = [0, 1, 2].map(|index| fleet[index].tenant("a"));

    let first = create(&zero, "One", json!({"instructions": "These are for the first turn alone."}));
    let second = one.stream(RESPONSES, request("Two", after(&first))).last().unwrap()["response"].take();
    let so_far = json!([user("One"), first["output"][0], user("Two")]);
    assert_prompt(&one, &second, so_far.clone());
    let referring = create(&two, json!([user("Six"), reference(&first), user("Ten"), reference(&second)]), json!({}));
    assert_prompt(&two, &referring, json!([user("Six"), first["output"][0], user("Ten"), second["output"][0]]));
    for client in [&zero, &one, &two] {
        assert_eq!([client.get(&path(&first)).ok(), client.get(&path(&second)).ok()], [first.clone(), second.clone()]);
        assert_eq!(held(client)[0], 1);
    }

    // Only its tenant reaches it, and only its `cache_salt` continues it.
    let salted = create(&zero, "Mine", json!({"cache_salt": "user-1"}));
    for daemon in &fleet[..2] {
        assert_lost(&daemon.tenant("b"), &first);
        assert_out_of_reach(&daemon.tenant("a"), &first, json!({"cache_salt": "user-1"}));
        assert_out_of_reach(&daemon.tenant("a"), &salted, json!({"cache_salt": "user-2"}));
        assert_out_of_reach(&daemon.tenant("a"), &salted, json!({}));
        daemon.client(&[]).delete(&path(&first)).refused(401, "no API key");
    }
    assert_lost(&zero, &create(&zero, "Passing", json!({"store": false})));

    // A later turn keeps the whole conversation.
    assert_eq!(two.delete(&path(&first)).ok(), json!({"id": first["id"], "object": "response", "deleted": true}));
    assert_lost(&zero, &first);
    let third = create(&zero, "Three", after(&second));
    assert_prompt(&zero, &third, json!([so_far[0], so_far[1], so_far[2], second["output"][0], user("Three")]));

    for stopping in &mut fleet[..2] {
        stopping.signal(Signal::TERM);
        assert!(stopping.wait().success());
    }
    eventually("the peers to leave", || (fleet[2].metric("kvlodge_peers", &[]) == 0.0).then_some(()));
    for response in [&second, &third, &referring, &salted] {
        assert_eq!(two.get(&path(response)).ok(), *response);
    }
    assert_lost(&two, &first);
    assert_out_of_reach(&two, &salted, json!({}));
    create(&two, "Still mine", merged(after(&salted), json!({"cache_salt": "user-1"})));
    let fourth = create(&two, "Four", after(&third));
    let listed = two.get(&format!("{}/input_items?order=asc", path(&fourth))).ok()["data"].take();
    assert_eq!(listed.as_array().unwrap().len(), 7);
    let unnamed = json!([{"type": "item_reference", "id": listed[0]["id"]}, user("Hi")]);
    two.post(RESPONSES, request(unnamed, json!({}))).refused(404, LOST);
    assert_prompt(&two, &fourth, listed);
}

#[test]
fn a_forwarded_request_is_stored_once_and_a_silent_peer_is_not_taken_for_a_loss() {
    let model = small_model();
    let fleet = fleet(&Manifests::of_model(model.path(), 60, json!({"a": {}})), 2);
    let [entry, holder] = [0, 1].map(|index| fleet[index].tenant("a"));
    let first = create(&holder, "One more word. ".repeat(30), json!({}));
    until_heard(&fleet[0], &fleet[1]);
    let answer = entry.post(RESPONSES, request("Two", after(&first)));
    assert_eq!(answer.headers["x-kvlodge-replica"], fleet[1].address);
    let second = answer.ok();
    assert_eq!(entry.get(&path(&second)).ok(), second);
    assert_eq!([held(&entry)[0], held(&holder)[0]], [0, 2]);

    fleet[1].signal(Signal::STOP);
    std::thread::scope(|scope| {
        scope.spawn(|| entry.get(&path(&first)).refused(503, "did not answer"));
        entry.delete(&path(&second)).refused(503, "did not answer");
    });
    fleet[1].signal(Signal::KILL);
    eventually("the peer to leave", || (fleet[0].metric("kvlodge_peers", &[]) == 0.0).then_some(()));
    assert_lost(&entry, &first);
}

#[test]
fn requests_that_wait_for_a_silent_peer_hold_up_no_other_tenant() {
    let model = small_model();
    let waiting = ["a", "b", "c", "d"];
    let tenants = json!({"a": {}, "b": {}, "c": {}, "d": {}, "other": {}});
    let fleet = fleet(&Manifests::of_model(model.path(), 60, tenants), 2);
    let first = create(&fleet[1].tenant("a"), "Hi", json!({}));
    fleet[1].signal(Signal::STOP);
    // These are as many as a replica prepares at once, and the three below are more than one tenant may.
    let mut connections = Vec::new();
    for client in waiting.map(|name| fleet[0].tenant(name)) {
        for _ in 0..2 {
            connections.push(client.begin(RESPONSES, request("Two", after(&first))));
        }
    }
    let asked = path(&first);
    let other = &fleet[0].tenant("other");
    std::thread::scope(|scope| {
        for path in [asked.clone(), format!("{asked}/input_items")] {
            scope.spawn(move || other.get(&path).refused(503, "did not answer"));
        }
        scope.spawn(|| other.delete(&asked).refused(503, "did not answer"));
        // Held up, these would be answered only once the peer has been given up.
        for _ in 0..20 {
            other.get("/v1/models").ok();
        }
        assert_eq!(fleet[0].metric("kvlodge_peers", &[]), 1.0);
    });
    for connection in connections {
        Response::read(connection).refused(503, "did not answer");
    }
    fleet[1].signal(Signal::KILL);
}

#[test]
fn a_late_forgetting_erases_the_blocks_of_a_conversation_that_went_on_meanwhile() {
    let model = small_model();
    let manifests = Manifests::of_model(model.path(), 60, json!({"a": {}}));
    // They do not know each other. Each lists only an address that confirms nothing.
    let [unaware, told] = [(); 2].map(|()| fleet(&manifests, 1).remove(0));
    let client = unaware.tenant("a");
    let first = create(&client, "One more word. ".repeat(10), json!({}));
    told.tenant("a").post("/v1/cache/forget", json!({"all": true})).refused(503, "not every replica");
    let second = create(&client, "Two", after(&first));
    let retained = || client.get("/v1/cache").ok()["retained_bytes"].as_u64().unwrap();
    eventually("the blocks to be kept", || (retained() > 0).then_some(()));

    let peers = format!("{},{}", unaware.admin_address, told.admin_address);
    let _between = Daemon::start_with(PROGRAM, &manifests, &["--threads", "1", "--peers", &peers]);
    eventually("the responses to go", || (held(&client)[0] == 0).then_some(()));
    eventually("the blocks to go", || (retained() == 0).then_some(()));
    assert_lost(&client, &second);
}

#[test]
fn forgetting_erases_responses_on_every_replica_also_running_and_handed_over_ones() {
    let model = small_model();
    let mut manifests = Manifests::of_model(model.path(), 600, json!({"a": {}, "b": {}}));
    manifests.model["routing"] = json!({"forwarding": "Disabled"});
    // Only the first lists an address that never answers, which would confirm no forgetting.
    let mut fleet = fleet(&manifests, 1);
    for _ in 0..2 {
        let peers = Vec::from_iter(fleet.iter().map(|daemon| daemon.admin_address.clone())).join(",");
        fleet.push(Daemon::start_with(PROGRAM, &manifests, &["--threads", "1", "--peers", &peers]));
    }
    let is_joined = |daemon: &Daemon| daemon.metric("kvlodge_peers", &[]) == 2.0;
    eventually("the replicas to meet", || fleet.iter().all(is_joined).then_some(()));
    let [zero, one, two] = [0, 1, 2].map(|index| fleet[index].tenant("a"));
    let salt = || json!({"cache_salt": "user-1"});
    let status = |response| one.get(&path(response)).status;
    let kept = create(&zero, "Hi", json!({"cache_salt": "user-2"}));
    let neighbours = create(&fleet[0].tenant("b"), "Hi", salt());
    let first = create(&zero, "Hi", salt());
    let second = create(&two, "Two", merged(after(&first), salt()));
    fleet[2].signal(Signal::TERM);
    assert!(fleet[2].wait().success());
    let forget = |body: Value| one.post("/v1/cache/forget", body);
    eventually("it to be given up", || (forget(json!({"cache_salt": "nobody"})).status == 200).then_some(()));
    assert_eq!(status(&second), 200);

    let mut running = zero.stream(RESPONSES, request("Go on", merged(salt(), json!({"max_output_tokens": 600}))));
    running.next().unwrap();
    forget(salt()).ok();
    let ran = running.last().unwrap()["response"].take();
    let later = create(&zero, "Hi", salt());
    assert_eq!([&first, &second, &ran, &kept, &later].map(status), [404, 404, 404, 200, 200]);

    forget(json!({"all": true})).ok();
    assert_eq!([held(&zero), held(&one)], [[0, 0], [0, 0]]);
    fleet[1].tenant("b").get(&path(&neighbours)).ok();
}

#[test]
fn responses_go_with_their_tenants_ttl_salt_and_removal() {
    let model = small_model();
    let tenants = json!({"brief": {}, "salted": {}, "removed": {}, "untouched": {}});
    let mut manifests = Manifests::of_model(model.path(), 60, tenants);
    let daemon = Daemon::start(PROGRAM, &manifests);
    let names = ["brief", "salted", "removed", "untouched"];
    let responses = names.map(|name| create(&daemon.tenant(name), "Hi", json!({})));

    let original = manifests.clone();
    manifests.tenant("brief")["ttl"] = "1s".into();
    manifests.tenant("salted")["salt"] = json!({"generation": 2});
    manifests.policy["tenants"].as_array_mut().unwrap().retain(|tenant| tenant["name"] != "removed");
    daemon.edit(&manifests);
    eventually("the ttl", || (held(&daemon.tenant("brief")) == [0, 0]).then_some(()));
    daemon.edit(&original);
    for (name, response) in names.iter().zip(&responses).take(3) {
        assert_lost(&daemon.tenant(name), response);
    }
    assert_eq!(daemon.tenant("untouched").get(&path(&responses[3])).ok(), responses[3]);
    assert!(!daemon.log().contains(responses[3]["id"].as_str().unwrap()));
}

#[test]
fn a_history_that_is_sent_again_is_held_once_and_references_cannot_multiply_past_a_body() {
    let model = small_model();
    let daemon = Daemon::start(PROGRAM, &Manifests::of_model(model.path(), 400, json!({"a": {}})));
    let client = daemon.tenant("a");
    // The prompt does not hold it, but the store does.
    let padding = json!({"padding": "x".repeat(20_000)});
    let mut history = Vec::new();
    for _ in 0..10 {
        history.push(merged(user("Hi"), padding.clone()));
        history.push(create(&client, history.clone(), json!({}))["output"][0].take());
    }
    assert!((200_000..260_000).contains(&held(&client)[1]), "{:?}", held(&client));

    let long = create(&client, "Hi", json!({"max_output_tokens": 300}));
    let references = vec![reference(&long); 60_000];
    client.post(RESPONSES, request(references, json!({}))).refused(400, "over the limit of 32 MiB");

    let items = format!("{}/input_items", path(&long));
    for query in ["limit=0", "limit=x", "order=up", "after=nothing"] {
        client.get(&format!("{items}?{query}")).refused(400, query.split('=').next().unwrap());
    }
    client.get(&format!("{}?stream=true", path(&long))).refused(400, "`stream`");
    client.get(&format!("{RESPONSES}/%ff")).refused(404, LOST);
}

#[test]
#[ignore = "KVLODGE_TEST_RELEASED must name a folder with the first release's programs"]
fn a_peer_of_the_first_release_serves_what_it_can_and_the_rest_runs_here() {
    let model = small_model();
    let manifests = Manifests::of_model(model.path(), 60, json!({"a": {}}));
    let mut new = fleet(&manifests, 1).remove(0);
    let program = format!("{}/kvlodge", env::var("KVLODGE_TEST_RELEASED").unwrap());
    let old = Daemon::start_with(program, &manifests, &["--threads", "1", "--peers", &new.admin_address]);
    let system = "One more word. ".repeat(30);
    old.tenant("a").post(CHAT, chat(&system, "Hi")).ok();
    eventually("the replicas to meet", || (new.metric("kvlodge_peers", &[]) == 1.0).then_some(()));
    let client = new.tenant("a");
    until_heard(&new, &old);
    assert_eq!(client.post(CHAT, chat(&system, "Hi")).headers["x-kvlodge-replica"], old.address);

    let returned = || new.metric("kvlodge_forwarded_requests_total", &[("outcome", "returned")]);
    let first = create(&client, "Hi", json!({"instructions": system}));
    assert_eq!(returned(), 1.0);
    create(&client, "Two", after(&first));
    client.delete(&path(&first)).ok();
    assert_lost(&client, &first);
    new.signal(Signal::TERM);
    assert!(new.wait().success());
    old.tenant("a").post(CHAT, chat(&system, "Hi")).ok();
}
