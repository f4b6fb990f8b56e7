//! Quantized weights in the download cache.

use std::fs;
use std::path::Path;
use std::process::Command;

use kvlodge_tests::{Daemon, prompt, write_small_model};
use serde_json::{Value, json};

use super::hub::WEIGHTS;
use super::{OFFLINE, Site};
use crate::PROGRAM;

const REPO: &str = "team/small";
const KEPT: &str = "kept the packed weights";
const READ: &str = "read the packed weights";

fn serve(command: &mut Command, model: impl AsRef<Path>) -> Daemon {
    let flags = ["serve", "--quantization", "int4", "--kv-memory", "1Mi", "--served-name", "small", "--model"];
    Daemon::spawn(command.args(flags).arg(model.as_ref())).ready()
}

fn answer(daemon: &Daemon) -> Value {
    let fields = json!({"model": "small", "max_tokens": 4, "logprobs": 2});
    daemon.client(&[]).complete(&prompt(1, 20), fields)["choices"].take()
}

/// The file that the log names with this message.
#[track_caller]
fn named(daemon: &Daemon, message: &str) -> String {
    let line = daemon.logged(message).pop().unwrap_or_else(|| panic!("no {message:?} in {}", daemon.log()));
    line["file"].as_str().unwrap().to_owned()
}

#[test]
fn a_restart_reads_the_packed_weights_and_not_the_checkpoint() {
    let site = Site::new();
    let first = serve(&mut site.command(), REPO);
    assert_eq!(first.logged("loaded")[0]["quantization"], "int4");
    let file = named(&first, KEPT);
    assert!(Path::new(&file).starts_with(site.repo().join(".kvlodge.packed")), "{file}");

    // As a mount with `fsGroup` does, this moves the time of the inode's last change.
    let weights = site.file(WEIGHTS);
    fs::set_permissions(&weights, weights.metadata().unwrap().permissions()).unwrap();
    let second = serve(site.command().envs([OFFLINE]), REPO);
    assert_eq!(named(&second, READ), file);
    if cfg!(target_os = "linux") {
        let io = fs::read_to_string(format!("/proc/{}/io", second.id())).unwrap();
        let read: u64 = io.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap();
        assert!(read < weights.metadata().unwrap().len(), "it read {read} bytes");
    }
    assert_eq!(answer(&second), answer(&first));
}

#[test]
fn a_models_own_folder_is_never_written_to_and_keeping_can_be_turned_off() {
    let (site, model) = (Site::new(), tempfile::tempdir().unwrap());
    write_small_model(model.path());
    let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
    let files = count(model.path());

    serve(site.command().env("KVLODGE_KEEP_PACKED", "0"), &model);
    assert_eq!(count(site.home.path()), 0);
    serve(site.command().env("HF_HOME", model.path()), &model);
    let file = named(&serve(&mut site.command(), &model), KEPT);
    assert!(Path::new(&file).starts_with(site.home.path().join("hub/.kvlodge.packed")), "{file}");
    assert_eq!(count(model.path()), files);
}

/// A limit on the size of a file stands for the disk's.
#[test]
fn a_full_disk_is_warned_of_and_left_with_no_part_of_the_file() {
    let (home, model) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_small_model(model.path());
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 1000; exec "$0" "$@""#, PROGRAM]).env("HF_HUB_CACHE", home.path());
    let daemon = serve(&mut limited, &model);
    let file = named(&daemon, "cannot keep the packed weights");
    assert!(answer(&daemon)[0]["text"].is_string());
    let left = fs::read_dir(Path::new(&file).parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(left.map(|path| path.extension().unwrap().to_owned()).collect::<Vec<_>>(), ["digest"]);
}
