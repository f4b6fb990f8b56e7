use kvlodge_tests::{Daemon, Manifests, Response, SMOL, prompt};
use serde_json::{Value, json};

use crate::shared::{DAEMON, GATEWAY_KEY, guest};
use crate::{CHAT, COMPLETIONS, MESSAGES, PROGRAM, reuse};

/// Each of these tenants has its own limit, so the largest request shows who the daemon takes the caller for.
fn identify(headers: &[(&str, &str)]) -> &'static str {
    let response = DAEMON.client(headers).get("/v1/models");
    if response.status == 401 {
        return "nobody";
    }
    match response.ok()["data"][0]["max_model_len"].as_u64().unwrap() / 16 {
        10 => "acme",
        11 => "rotating",
        40 => "unlisted",
        _ => "another",
    }
}

#[test]
fn a_key_picks_its_tenant() {
    let acme = Manifests::key("acme");
    assert_eq!(identify(&[("authorization", &format!("Bearer {acme}"))]), "acme");
    assert_eq!(identify(&[("authorization", &format!("bearer  {acme}"))]), "acme");
    assert_eq!(identify(&[("x-api-key", &acme)]), "acme");
    assert_eq!(identify(&[("x-api-key", &acme), ("authorization", "Bearer placeholder")]), "acme");
    assert_eq!(identify(&[("x-api-key", "sk-old")]), "rotating");
    assert_eq!(identify(&[("x-api-key", "sk-new")]), "rotating");

    assert_eq!(identify(&[]), "nobody");
    assert_eq!(identify(&[("x-api-key", "")]), "nobody");
    assert_eq!(identify(&[("x-api-key", &acme[1..])]), "nobody");
    assert_eq!(identify(&[("authorization", &format!("Basic {acme}"))]), "nobody");
    assert_eq!(identify(&[("x-api-key", &Manifests::key("twin-a"))]), "nobody");
    assert_eq!(identify(&[("x-api-key", &acme), ("authorization", "Bearer sk-new")]), "nobody");
}

#[test]
fn tenants_that_share_their_only_key_are_reported_as_locked_out() {
    let mut manifests = Manifests::new(4, json!({"one": {}, "other": {}, "third": {}}));
    manifests.keys["other"] = Manifests::key("one").into();
    let report = Daemon::start(PROGRAM, &manifests).cache();
    let locked_out = report["tenants"].as_array().unwrap().iter().filter(|tenant| tenant["locked_out"] == true);
    assert_eq!(locked_out.map(|tenant| &tenant["name"]).collect::<Vec<_>>(), ["one", "other"]);
}

#[test]
fn only_the_gateway_is_believed_about_the_header() {
    let gateway = ("x-api-key", GATEWAY_KEY);
    assert_eq!(identify(&[gateway, ("x-tenant-id", "acme")]), "acme");
    assert_eq!(identify(&[gateway, ("x-tenant-id", "newcomer")]), "unlisted");
    assert_eq!(identify(&[("x-api-key", "sk-new"), ("x-tenant-id", "acme")]), "rotating");
    assert_eq!(identify(&[gateway, ("authorization", "Bearer sk-new"), ("x-tenant-id", "acme")]), "rotating");

    assert_eq!(identify(&[("x-tenant-id", "acme")]), "nobody");
    assert_eq!(identify(&[gateway]), "nobody");
    assert_eq!(identify(&[gateway, ("x-tenant-id", "acme"), ("x-tenant-id", "acme")]), "nobody");
    for name in ["", "acme, rotating", "locked-out", &"x".repeat(300)] {
        assert_eq!(identify(&[gateway, ("x-tenant-id", name)]), "nobody", "{name}");
    }
}

#[test]
fn no_field_of_a_body_picks_the_tenant() {
    let reused = |tenant, fields| reuse(&guest(tenant).complete(&prompt(1, 4), fields)).0;
    assert_eq!([reused("victim", json!({})), reused("victim", json!({}))], [0, 3]);
    let names = ["tenant", "user", "x-tenant-id", "prompt_cache_key"];
    assert_eq!(reused("impostor", Value::from_iter(names.map(|name| (name, "victim")))), 0);
    assert_eq!(reused("vic", json!({"cache_salt": "tim"})), 0);
    assert_eq!(reused("vic", json!({"cache_salt": "victim"})), 0);
}

#[test]
fn every_route_refuses_a_stranger_before_the_body_comes() {
    for route in
        [COMPLETIONS, CHAT, crate::RESPONSES, MESSAGES, "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
    {
        for headers in [&[][..], &[("x-api-key", "sk-wrong")]] {
            let response = Response::read(DAEMON.client(headers).open(route, "content-length: 1000000"));
            assert!(response.headers["x-request-id"].as_bytes().starts_with(b"req_"));
            assert_eq!(response.headers["x-kvlodge-replica"], DAEMON.address);
            assert_eq!(response.refused(401, "key")["error"]["type"], "authentication_error");
        }
    }
    let paths = ["/v1/models", "/v1/models/smol", "/", "/cache", "/metrics", "/peer/v1/news"];
    assert_eq!(paths.map(|path| DAEMON.client(&[]).get(path).status), [401, 401, 404, 404, 404, 404]);
    DAEMON.client(&[]).get("/health").ok();
}

#[test]
fn a_tenant_sees_and_uses_only_its_adapters() {
    let names = |models: Value| models["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect();
    let listed = |tenant| Value::Array(names(DAEMON.tenant(tenant).get("/v1/models").ok()));
    assert_eq!(listed("acme"), json!(["smol", SMOL]));
    assert_eq!(listed("tuned-too"), json!(["smol", SMOL, "legal"]));
    assert_eq!(listed("tuned"), json!(["smol", SMOL, "legal", "medical", "activated"]));
    assert_eq!(guest("browsing").get(&format!("/v1/models/{SMOL}")).ok()["id"], SMOL);
    assert_eq!(DAEMON.tenant("tuned").get("/v1/models/legal").ok()["parent"], "smol");

    let ask = |tenant, model| {
        DAEMON.tenant(tenant).post(COMPLETIONS, json!({"model": model, "prompt": prompt(0, 1), "max_tokens": 1}))
    };
    let refusal = |model| ask("tuned-too", model).refused(404, model).to_string().replace(model, "NAME");
    for model in ["medical", "broken", "absent"] {
        assert_eq!(refusal(model), refusal("unheard-of"));
    }
    ask("tuned", "broken").refused(503, "could not be loaded");
    let broken = &DAEMON.cache()["adapters"][3];
    assert!(broken["error"].as_str().unwrap().contains("use_dora"), "{broken}");
    assert_eq!(DAEMON.metric("kvlodge_adapter_ready", &[("adapter", "broken")]), 0.0);
    assert_eq!(DAEMON.metric("kvlodge_adapter_ready", &[]), 3.0);
}
