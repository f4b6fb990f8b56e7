use std::io::Write;

use kvlodge_tests::{
    BLOCK_BYTES, Daemon, Manifests, Response, SMOL, completion, eventually, merged, model, prompt, write_adapter,
};
use serde_json::{Value, json};

use crate::{COMPLETIONS, PROGRAM, reuse};

/// One daemon goes through every edit, as one in production would.
#[test]
fn edits_apply_to_a_running_daemon() {
    let mut manifests = Manifests::new(64, json!({"acme": {"adapters": ["*"]}, "bystander": {}, "leaving": {}}));
    let daemon = Daemon::start(PROGRAM, &manifests);
    let bystander = || reuse(&daemon.tenant("bystander").complete(&prompt(1, 20), json!({}))).0;
    assert_eq!(bystander(), 0);

    a_running_request_outlives_its_tenant(&daemon, &mut manifests);
    a_salt_forgets_and_a_limit_evicts(&daemon, &mut manifests);
    an_adapter_is_known_by_its_content(&daemon, &mut manifests);
    keys_rotate_and_an_invalid_edit_still_revokes(&daemon, &mut manifests);
    assert_eq!(bystander(), 19);

    manifests.model["cachePolicyRef"]["name"] = "missing".into();
    daemon.edit(&manifests);
    daemon.tenant("bystander").get("/v1/models").refused(503, "no cache policy");
    assert_eq!(["/readyz", "/healthz"].map(|probe| daemon.admin().get(probe).status), [503, 200]);

    an_empty_budget_and_a_lost_policy_are_logged(&daemon, &mut manifests);
}

fn an_empty_budget_and_a_lost_policy_are_logged(daemon: &Daemon, manifests: &mut Manifests) {
    let warnings = ["for tenant bystander, limit is", "cachePolicyRef was removed", "no model names it: smol has no"];
    let logged = || warnings.map(|words| daemon.log().contains(words));
    assert_eq!(logged(), [false; 3]);
    manifests.model["cachePolicyRef"]["name"] = "teams".into();
    manifests.tenant("bystander")["memory"] = json!({"limit": BLOCK_BYTES - 1});
    daemon.edit(manifests);
    manifests.model["cachePolicyRef"] = Value::Null;
    daemon.edit(manifests);
    eventually("the warnings", || (logged() == [true; 3]).then_some(()));
}

fn a_running_request_outlives_its_tenant(daemon: &Daemon, manifests: &mut Manifests) {
    let (client, free) = (daemon.tenant("leaving"), daemon.cache()["free_bytes"].take());
    let mut stream =
        client.stream(COMPLETIONS, merged(completion(&prompt(2, 4)), json!({"max_tokens": 1000, "logprobs": 0})));
    stream.next().unwrap();

    manifests.policy["tenants"].as_array_mut().unwrap().pop();
    daemon.edit(manifests);
    client.get("/v1/models").refused(401, "not valid");

    // More tokens than can have been generated before the edit.
    let earlier = daemon.metric("kvlodge_inter_token_seconds_count", &[]) as usize;
    let later = stream.nth(earlier + 1).unwrap();
    assert!(later["choices"][0]["finish_reason"].is_null() && later["error"].is_null(), "{later}");
    drop(stream);
    eventually("its blocks to go", || (daemon.cache()["free_bytes"] == free).then_some(()));
    assert!(!daemon.admin().get("/metrics").text.contains("leaving"));
}

fn a_salt_forgets_and_a_limit_evicts(daemon: &Daemon, manifests: &mut Manifests) {
    let ask = |seed| daemon.tenant("acme").complete(&prompt(seed, 20), json!({}));
    let held = || daemon.metric("kvlodge_cache_bytes", &[("tenant", "acme")]) as u64 / BLOCK_BYTES;
    ask(3);
    manifests.tenant("acme")["salt"] = json!({"generation": 2});
    daemon.edit(manifests);
    assert_eq!(held(), 0);
    assert_eq!(reuse(&ask(3)), (0, "new"));

    ask(4);
    assert_eq!(held(), 4);
    manifests.tenant("acme")["memory"] = json!({"limit": 2 * BLOCK_BYTES + 1});
    daemon.edit(manifests);
    assert_eq!((held(), &daemon.cache()["largest_request"]["acme"]), (2, &json!(32)));
    manifests.tenant("acme")["memory"] = json!({});
}

fn an_adapter_is_known_by_its_content(daemon: &Daemon, manifests: &mut Manifests) {
    let folder = tempfile::tempdir().unwrap();
    let mut publish = |seed, generation: u32| {
        write_adapter(folder.path(), &model(SMOL), seed, None);
        manifests.model["adapters"] =
            json!([{"name": "legal", "source": {"path": folder.path()}, "generation": generation}]);
        daemon.edit(manifests);
        daemon.tenant("acme").complete(&prompt(5, 10), json!({"model": "legal", "logprobs": 0}))
    };
    let [first, unchanged, replaced, restored] = [publish(1, 1), publish(1, 2), publish(2, 3), publish(1, 4)];
    assert_eq!([&first, &unchanged, &replaced, &restored].map(|answer| reuse(answer).0), [0, 9, 0, 0]);
    assert!(first["choices"] == restored["choices"] && first["choices"] != replaced["choices"]);
    manifests.model["adapters"] = json!([]);
}

fn keys_rotate_and_an_invalid_edit_still_revokes(daemon: &Daemon, manifests: &mut Manifests) {
    let status = |key: &str| daemon.client(&[("x-api-key", key)]).get("/v1/models").status;
    let is_used =
        |key| daemon.metric("kvlodge_key_last_used_timestamp_seconds", &[("tenant", "acme"), ("key", key)]) > 0.0;
    let old = Manifests::key("acme");
    manifests.keys["acme"] = format!("sk-new\n{old}").into();
    daemon.edit(manifests);
    assert_eq!([is_used("1"), is_used("2")], [false, true]);
    assert_eq!([status("sk-new"), status(&old)], [200, 200]);

    let refuses = |manifests: &Manifests, words: &str| {
        daemon.edit(manifests);
        let error = daemon.cache()["policy_error"].take();
        assert!(error.as_str().is_some_and(|error| error.contains(words)), "{error}");
        assert_eq!(daemon.metric("kvlodge_policy_enforced", &[]), 0.0);
    };
    let body = br#"{"prompt":"a"}"#;
    let mut slow = daemon.client(&[("x-api-key", &old)]).announce("/tokenize", body.len());
    manifests.keys["acme"] = "sk-new\nsk-newer".into();
    manifests.tenant("acme")["ttl"] = "soon".into();
    refuses(manifests, "spec.tenants[0].ttl");
    assert_eq!([status("sk-new"), status(&old), status("sk-newer")], [200, 401, 401]);
    slow.write_all(body).unwrap();
    Response::read(slow).refused(401, "not valid");

    // Only a replica, which has the tokenizer, can tell that this does not fit.
    manifests.tenant("acme")["ttl"] = Value::Null;
    manifests.tenant("acme")["memory"] = json!({"guaranteed": "100%"});
    manifests.policy["sharedPrefixes"] = json!([{"name": "greeting", "text": "Hello"}]);
    manifests.keys["acme"] = "sk-newer".into();
    refuses(manifests, "exceed the pool");
    assert_eq!([status("sk-new"), status("sk-newer"), status(&Manifests::key("bystander"))], [401, 401, 200]);

    manifests.tenant("acme")["memory"] = json!({"guaranteed": "50%"});
    daemon.edit(manifests);
    assert_eq!((status("sk-newer"), daemon.metric("kvlodge_policy_enforced", &[])), (200, 1.0));
}
