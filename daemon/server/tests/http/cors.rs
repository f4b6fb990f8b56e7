//! The headers for browsers. `tests/browser/cors.test.js` has a browser's own verdict on them.

use kvlodge_tests::{Daemon, Manifests, Response};
use serde_json::json;

use crate::flags::{serve, small_model};
use crate::{CHAT, PROGRAM};

const APP: &str = "https://app.example.com";
const ALLOW_ORIGIN: &str = "access-control-allow-origin";

fn preflight(daemon: &Daemon, origin: &str) -> Response {
    daemon.client(&[("origin", origin), ("access-control-request-method", "POST")]).options(CHAT)
}

#[test]
fn only_listed_origins_are_allowed_and_an_edit_applies_at_once() {
    let model = small_model();
    let mut manifests = Manifests::of_model(model.path(), 16, json!({"a": {}}));
    let daemon = Daemon::start(PROGRAM, &manifests);
    let is_allowed = |origin| {
        let answer = daemon.client(&[("origin", origin)]).get("/v1/models");
        let preflight = preflight(&daemon, origin);
        assert_eq!(answer.status, 401);
        assert_eq!(answer.headers.get(ALLOW_ORIGIN), preflight.headers.get(ALLOW_ORIGIN));
        preflight.headers.get(ALLOW_ORIGIN).is_some_and(|allowed| allowed == origin)
    };
    assert!(!is_allowed(APP));

    manifests.model["cors"] = json!({"allowedOrigins": [format!("{APP}:443")]});
    daemon.edit(&manifests);
    assert!(is_allowed(APP));
    for other in ["http://app.example.com", "https://app.example.com:8443", "https://app.example.com.evil", "null"] {
        assert!(!is_allowed(other), "{other}");
    }
    assert_eq!(daemon.tenant("a").get("/v1/models").headers["vary"], "origin");
    let admin = kvlodge_tests::Client::new(&daemon.admin_address, &[("origin", APP)]);
    assert!(!admin.get("/cache").headers.contains_key(ALLOW_ORIGIN));

    manifests.model["cors"] = json!({});
    daemon.edit(&manifests);
    assert!(!is_allowed(APP));
}

#[test]
fn a_flag_allows_origins_from_the_first_answer_on() {
    let model = small_model();
    let daemon = Daemon::spawn(&mut serve(&model, "--kv-memory 1Mi --allowed-origin http://a --allowed-origin *"));
    let answer = preflight(&daemon, APP);
    assert_eq!((answer.status, &answer.headers[ALLOW_ORIGIN]), (204, &APP.parse().unwrap()));

    let refusal = serve(&model, "--allowed-origin http://a/").output().unwrap();
    assert!(String::from_utf8(refusal.stderr).unwrap().contains("is not an origin such as"));
}
