//! A daemon under a cap on memory, with a tenant that misbehaves and one that must not notice.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use kvlodge_tests::{Client, Daemon, Manifests, prompt, write_small_model};
use serde_json::{Value, json};

/// It counts pages that are never touched too, such as the stacks of the threads that compile schemas.
const CAP_MIB: u64 = 1536;

pub static SMALL_MODEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (folder, fresh) = (home.join("small-model"), tempfile::tempdir_in(home).unwrap());
    write_small_model(fresh.path());
    fs::create_dir_all(&folder).unwrap();
    // A long soak in another process may be reading the files that these replace.
    for file in fs::read_dir(&fresh).unwrap().map(Result::unwrap) {
        fs::rename(file.path(), folder.join(file.file_name())).unwrap();
    }
    folder
});

pub struct Capped {
    pub daemon: Daemon,
    pub rude: Client,
    usual_answer: Value,
    usual_kib: u64,
}

impl Capped {
    /// With the small model.
    pub fn new() -> Self {
        Self::start(&Self::manifests())
    }

    pub fn manifests() -> Manifests {
        Manifests::of_model(&SMALL_MODEL, 600, json!({"rude": {}, "polite": {"memory": {"guaranteed": "1%"}}}))
    }

    pub fn start(manifests: &Manifests) -> Self {
        kvlodge_tests::allow_many_connections();
        let daemon = Daemon::start_with(crate::PROGRAM, manifests, &["--threads", "1"]);
        daemon.cap_memory(CAP_MIB);
        let usual_answer = polite_answer(&daemon);
        Self { rude: daemon.tenant("rude"), usual_answer, usual_kib: daemon.resident_kib(), daemon }
    }

    /// The other tenant gets its answer now, and resident memory has never grown by this much.
    #[track_caller]
    pub fn is_unharmed_within(&self, mib: u64) {
        assert_eq!(polite_answer(&self.daemon), self.usual_answer);
        let growth = self.daemon.peak_kib().saturating_sub(self.usual_kib) >> 10;
        println!("grew by {growth} MiB");
        assert!(growth < mib, "memory grew by {growth} MiB");
    }
}

fn polite_answer(daemon: &Daemon) -> Value {
    daemon.tenant("polite").complete(&prompt(1, 4), json!({"max_tokens": 3, "logprobs": 1}))["choices"].take()
}
