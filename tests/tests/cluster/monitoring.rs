//! The alerts and the dashboard, in a real Prometheus that scrapes the cluster's pods.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use regex::Regex;
use reqwest::Url;
use serde_json::{Value, json};

use crate::harness::{ACME, GLOBEX, OPERATOR_NAMESPACE, Running, Site, read, until};

#[test]
#[ignore = "needs a cluster"]
fn every_query_finds_its_series_and_real_traffic_fires_an_alert() {
    let site = Site::new("monitoring");
    site.apply_policy();
    let limit = json!([{"op": "add", "path": "/spec/tenants/1/memory/limit", "value": "10%"}]);
    site.kubectl(&format!("patch kvp teams --type=json -p {limit}"));
    site.apply_model("smol", json!({"cachePolicyRef": {"name": "teams"}}));
    let service = site.ready();

    let (folder, alerts) = (tempfile::tempdir().unwrap(), read("charts/kvlodge/files/alerts.yaml"));
    let impatient = Regex::new(r"for: \d+m").unwrap().replace_all(&alerts, "for: 2s");
    std::fs::write(folder.path().join("alerts.yaml"), &*impatient).unwrap();
    let (_prometheus, address) = start_prometheus(&site, folder.path());
    let query = |query: &str| {
        let mut url = Url::parse(&format!("http://{address}/api/v1/query")).unwrap();
        url.query_pairs_mut().append_pair("query", query);
        let answer: Value = site.http.get(url).send().and_then(|answer| answer.json()).unwrap_or_default();
        answer["data"]["result"].as_array().map_or(0, Vec::len)
    };
    let firing =
        |alert: &str, labels: &str| query(&format!("ALERTS{{alertstate='firing', alertname='{alert}', {labels}}}"));
    until("a scrape", || query("kvlodge_cache_capacity_bytes"), |&series| series == 1);

    // globex may hold three blocks, and keeps coming back to six.
    let round = || {
        service.reused(ACME, 0, 32);
        (0..3).for_each(|prompt| _ = service.reused(GLOBEX, prompt, 32));
        firing("KvlodgeTenantThrashing", "tenant='globex'")
    };
    until("the alert", round, |&alerts| alerts == 1);
    assert_eq!(firing("KvlodgeTenantThrashing", "tenant='acme'"), 0);
    let answer = json!({"model": "smol", "prompt": "Once", "max_tokens": 4, "ignore_eos": true});
    service.post(ACME, "/v1/completions", &answer).unwrap().error_for_status().unwrap();

    site.patch("secret/keys", json!({"data": {"globex": null}}));
    let of_site = format!("namespace='{}'", site.namespace);
    until("the alert of a lock-out", || firing("KvlodgeTenantLockedOut", &of_site), |&alerts| alerts == 1);

    site.kubectl("delete kvp teams");
    until("requests to be turned away", || service.status(ACME), |&status| status == 503);
    until("the other alert", || firing("KvlodgePolicyNotEnforced", "model_name='smol'"), |&alerts| alerts == 1);
    site.apply_policy();

    let selector = Regex::new(r"(kvlodge_|vllm:)\w+(\{[^}]*\})?").unwrap();
    let dashboard = read("charts/kvlodge/files/dashboard.json").replace("$namespace", &site.namespace);
    let dashboard = dashboard.replace("$model", "smol").replace("$__rate_interval", "5m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    // Only a replica on a GPU has that one.
    let selectors =
        selector.find_iter(&alerts).map(|found| found.as_str()).filter(|&name| name != "kvlodge_kernel_fallback");
    let queries: BTreeSet<_> = targets.map(|target| target["expr"].as_str().unwrap()).chain(selectors).collect();
    assert!(queries.len() > 30, "{queries:?}");
    let empty = || queries.iter().filter(|text| query(text) == 0).collect::<Vec<_>>();
    until("every query to find series", empty, Vec::is_empty);
}

#[test]
fn every_alert_has_a_test_and_a_section_in_the_runbook() {
    let names = |path: &str, before: &str| {
        let pattern = Regex::new(&format!(r"{before}(Kvlodge\w+)")).unwrap();
        pattern.captures_iter(&read(path)).map(|found| found[1].to_owned()).collect::<BTreeSet<_>>()
    };
    let alerts = names("charts/kvlodge/files/alerts.yaml", "alert: ");
    assert!(!alerts.is_empty());
    assert_eq!(names("charts/kvlodge/tests/alerts.yaml", "alertname: "), alerts);
    assert_eq!(names("docs/runbook.md", "## "), alerts);
}

/// Scrapes the ports that the chart's PodMonitors name, through the API server.
fn start_prometheus(site: &Site, folder: &Path) -> (Running, String) {
    let meta = |name: &str| format!("__meta_kubernetes_{name}");
    let job = json!({
        "job_name": "pods",
        "honor_labels": true,
        "kubernetes_sd_configs": [
            {"role": "pod", "api_server": site.api, "namespaces": {"names": [site.namespace, OPERATOR_NAMESPACE]}}
        ],
        "relabel_configs": [
            {"source_labels": [meta("pod_container_port_name")], "regex": "admin|metrics", "action": "keep"},
            {"source_labels": [meta("namespace")], "target_label": "namespace"},
            {"source_labels": [meta("pod_name")], "target_label": "pod"},
            {"target_label": "__address__", "replacement": site.api.trim_start_matches("http://")},
            {
                "source_labels": ["namespace", "pod", meta("pod_container_port_number")], "regex": "(.+);(.+);(.+)",
                "target_label": "__metrics_path__", "replacement": "/api/v1/namespaces/$1/pods/$2:$3/proxy/metrics",
            },
        ],
    });
    let global = json!({"scrape_interval": "2s", "evaluation_interval": "2s"});
    let config = json!({"global": global, "rule_files": ["alerts.yaml"], "scrape_configs": [job]});
    std::fs::write(folder.join("prometheus.yml"), config.to_string()).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new("prometheus");
    command.args(["--log.level=error", "--web.listen-address", &address]).current_dir(folder).stdout(Stdio::null());
    (Running(command.spawn().unwrap()), address)
}
