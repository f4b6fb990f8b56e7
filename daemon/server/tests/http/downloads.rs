use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvlodge_tests::{Daemon, SMOL, eventually, model, prompt};
use serde_json::json;

use crate::PROGRAM;
use crate::shared::guest;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const FILES: [&str; 5] = ["config.json", "generation_config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"];

/// A hub with the one private repository `team/smol`. Its first download of the weights stalls, and its second breaks off.
fn answer(mut connection: TcpStream, weight_downloads: &AtomicUsize) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(&connection).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, ..] = head[0].split([' ', '?']).collect::<Vec<_>>()[..] else { return Ok(()) };
    let has_token = head.iter().any(|line| line.ends_with("Bearer hf_token"));
    let (folder, name) = (model(SMOL), path.rsplit('/').next().unwrap());
    let size = |name: &str| fs::metadata(folder.join(name)).unwrap().len();
    let mut begin = |status: &str, length: u64| {
        let headers =
            format!("connection: close\r\ncontent-length: {length}\r\nx-repo-commit: {COMMIT}\r\netag: \"{name}\"");
        write!(connection, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n")
    };
    let listing = match path.strip_prefix("/api/models/team/smol") {
        _ if !has_token || !path.contains("/team/smol") => return begin("401 Unauthorized", 0),
        Some(rest) if rest.starts_with("/tree/") => {
            json!(FILES.map(|path| json!({"type": "file", "oid": path, "path": path, "size": size(path)})))
        }
        Some(_) => json!({"id": "team/smol", "sha": COMMIT}),
        None if method == "HEAD" => return begin("200 OK", size(name)),
        None => {
            begin("200 OK", size(name))?;
            let attempt = if name == WEIGHTS { weight_downloads.fetch_add(1, Ordering::SeqCst) } else { usize::MAX };
            io::copy(
                &mut File::open(folder.join(name))?.take(if attempt < 2 { 1 << 20 } else { u64::MAX }),
                &mut connection,
            )?;
            return if attempt == 0 { connection.peek(&mut [0]).map(drop) } else { Ok(()) };
        }
    };
    begin("200 OK", listing.to_string().len() as u64)?;
    connection.write_all(listing.to_string().as_bytes())
}

#[test]
fn an_interrupted_download_never_loads_and_is_finished_later() {
    let (hub, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let (endpoint, weight_downloads) = (format!("http://{}", hub.local_addr().unwrap()), Arc::new(AtomicUsize::new(0)));
    let counter = weight_downloads.clone();
    std::thread::spawn(move || hub.incoming().for_each(|connection| _ = answer(connection.unwrap(), &counter)));
    let serve = |repo: &str, offline: &str| {
        let mut command = Command::new(PROGRAM);
        command.env_clear().env("HF_HOME", home.path()).env("HF_ENDPOINT", &endpoint).env("HF_TOKEN", "hf_token");
        Daemon::spawn(command.env("HF_HUB_OFFLINE", offline).args(["serve", "--model", repo]))
    };
    let fails = |mut daemon: Daemon, words: &str| {
        assert!(!daemon.wait().success() && daemon.log().lines().last().unwrap().contains(words), "{}", daemon.log());
    };
    fails(serve("team/typo", "0"), "the repository was not found");

    let stalled = serve("team/smol", "0");
    eventually("the weights to be asked for", || (weight_downloads.load(Ordering::SeqCst) == 1).then_some(()));
    assert_eq!(["/healthz", "/readyz"].map(|probe| stalled.admin().get(probe).status), [200, 503]);
    assert_eq!(stalled.cache()["settings_hash"], "");
    stalled.client(&[]).get("/v1/models").refused(503, "loading");
    drop(stalled);
    fails(serve("team/smol", "1"), "HF_HUB_OFFLINE");

    let daemon = serve("team/smol", "0").ready();
    let downloaded = daemon.client(&[]).complete(&prompt(1, 4), json!({"model": "team/smol", "logprobs": 2}));
    assert_eq!(downloaded["choices"], guest("downloading").complete(&prompt(1, 4), json!({"logprobs": 2}))["choices"]);
    assert_eq!(weight_downloads.load(Ordering::SeqCst), 3);
    let refs = home.path().join("hub/models--team--smol/refs");
    assert_eq!(fs::read_to_string(refs.join("main")).unwrap(), COMMIT);

    // Permissions do not bind root, so a file in the folder's place stands for a volume that is read-only.
    drop(daemon);
    fs::remove_dir_all(&refs).unwrap();
    fs::write(refs, "").unwrap();
    assert!(serve("team/smol", "0").ready().log().contains("cannot write"));
}
