mod mock;

use std::fs;

use clap::Parser;
use serde_json::Value;

use crate::mock::{Fault, KEY, start};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: kvlodge_bench::Args,
}

/// Gives the JSON and the page.
async fn bench(url: &str, key: &str, more: &[&str]) -> Result<(Value, String), String> {
    let folder = tempfile::tempdir().unwrap();
    let [json, html] = ["out.json", "out.html"].map(|name| folder.path().join(name).display().to_string());
    let common = ["bench", url, "--api-key", key, "--runs", "2", "--lengths", "400,100,2000", "--prefix", "200"];
    let line = [&common[..], &["--json", &json, "--html", &html], more].concat();
    kvlodge_bench::run(Command::parse_from(line).args).await.map_err(|error| format!("{error:#}"))?;
    Ok((serde_json::from_slice(&fs::read(json).unwrap()).unwrap(), fs::read_to_string(html).unwrap()))
}

fn results(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

#[tokio::test]
async fn cold_is_cold_and_warm_is_warm_however_often_it_runs() {
    let url = start(Fault::None).await;
    for spelling in [format!("{url}/v1/"), url.replace("http://", "")] {
        let (report, _) = bench(&spelling, KEY, &[]).await.unwrap();
        assert_eq!(results(&report).len(), 2 * (2 + 4));
        for (row, cache) in results(&report).iter().zip(["cold", "warm"].iter().cycle()) {
            let number = |name: &str| row[name].as_u64().unwrap();
            let (prefix, reused) = (number("prefix_tokens"), number("cached_tokens") / number("requests"));
            assert_eq!(row["cache"], *cache);
            assert!((prefix..prefix + 40).contains(&(number("prompt_tokens") / number("requests"))), "{row}");
            let hits = *cache == "warm" && row["workload"] != "changing first line";
            assert!(if hits { reused >= prefix } else { reused < 20 }, "{row}");
        }
        let skipped = "Skipped shared system prompt (2000 tokens): it does not fit the context.";
        assert_eq!(report["notes"], serde_json::json!([skipped]));
    }
}

#[tokio::test]
async fn the_admin_address_gives_memory_and_evictions() {
    let url = start(Fault::None).await;
    let (report, page) = bench(&url, KEY, &["--admin", &format!("{url}/admin")]).await.unwrap();
    let second = &report["memory"][1];
    assert_eq!(second["capacity_bytes"], 1_000_000);
    assert_eq!(second["retained_bytes"], (3 + 4 + 4) * 1000 + 1);
    assert_eq!(second["evicted_blocks"], 4);
    assert!(page.contains("blocks evicted"));
    let message = bench(&url, KEY, &["--admin", &format!("{url}/other")]).await.unwrap_err();
    assert!(message.contains("admin address of a kvlodge replica"), "{message}");
}

#[tokio::test]
async fn the_page_has_plots_and_shows_the_server_s_text_as_text() {
    let (report, page) = bench(&start(Fault::None).await, KEY, &[]).await.unwrap();
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(page.contains("&lt;script&gt;mock") && !page.contains("<script") && !page.contains("NaN"));
    assert!(!page.contains(KEY) && !report.to_string().contains(KEY));
}

#[tokio::test]
async fn cached_tokens_that_are_not_reported_are_not_zero() {
    let (report, page) = bench(&start(Fault::NoCachedTokens).await, KEY, &[]).await.unwrap();
    assert!(results(&report).iter().all(|row| row["cached_tokens"].is_null()));
    assert!(page.contains("reports no cached tokens") && page.contains("<td>not reported</td>"));
}

#[tokio::test]
async fn a_server_that_does_less_than_asked_gets_a_note() {
    for (fault, note) in [(Fault::NoCache, "reused less than half"), (Fault::NoIgnoreEos, "refuses `ignore_eos`")] {
        let (report, _) = bench(&start(fault).await, KEY, &[]).await.unwrap();
        assert!(report["notes"].to_string().contains(note), "{}", report["notes"]);
    }
}

#[tokio::test]
async fn every_answer_is_sampled() {
    bench(&start(Fault::OnlySamples).await, KEY, &[]).await.unwrap();
}

#[tokio::test]
async fn a_failure_is_named() {
    let cases = [
        (Fault::NoUsage, "stream_options.include_usage"),
        (Fault::NoStream, "no stream"),
        (Fault::Overloaded, "429 Too Many Requests: the queue is full"),
        (Fault::FailsInStream, "failed in the stream: out of memory"),
    ];
    for (fault, cause) in cases {
        let message = bench(&start(fault).await, KEY, &[]).await.unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    let refused = bench(&start(Fault::None).await, "mistyped", &[]).await.unwrap_err();
    assert!(refused.contains("401 Unauthorized: give a key") && !refused.contains("mistyped"), "{refused}");

    // A socket that is bound and does not listen keeps its port from other tests.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let down = bench(&format!("http://me:hunter2@{address}"), KEY, &[]).await.unwrap_err();
    assert!(down.starts_with(&format!("cannot reach http://{address}/v1/models: Connection refused")), "{down}");
}
