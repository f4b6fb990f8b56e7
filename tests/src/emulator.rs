//! The GPU emulator, built from the kernels' source with the machine's C++ compiler.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Without contraction, every processor rounds alike.
const FLAGS: &str =
    "-std=c++17 -O2 -march=native -ffp-contract=off -shared -fPIC -fno-strict-aliasing -Wall -Wextra -Werror";
/// Fibers jump between stacks, which a fortified `longjmp` refuses.
const FIBER_FLAGS: &str = "-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=0";

/// The library, with each fault planted: a piece of the kernels' source, and what takes its place.
///
/// # Panics
///
/// When a piece is not in the source exactly once, or the source does not compile.
pub fn gpu_emulator(faults: &[(&str, &str)]) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../daemon/cuda");
    let files = ["host", "kernels"].into_iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let read = |path: PathBuf| (path.strip_prefix(&root).unwrap().to_owned(), fs::read_to_string(&path).unwrap());
    let mut sources: Vec<_> = files.map(|entry| read(entry.unwrap().path())).collect();
    sources.sort();
    for (right, wrong) in faults {
        assert_eq!(sources.iter().map(|(_, text)| text.matches(right).count()).sum::<usize>(), 1, "{right}");
        sources.iter_mut().for_each(|(_, text)| *text = text.replace(right, wrong));
    }

    let mut hasher = DefaultHasher::new();
    (&sources, FLAGS, FIBER_FLAGS).hash(&mut hasher);
    let folder = std::env::current_exe().unwrap().with_file_name(format!("gpu-emulator-{:x}", hasher.finish()));
    let (library, unfinished) = (folder.join("emulator.so"), folder.join("unfinished.so"));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !library.exists() {
        for (path, text) in sources {
            fs::create_dir_all(folder.join(&path).parent().unwrap()).unwrap();
            fs::write(folder.join(path), text).unwrap();
        }
        let mut compiler = Command::new("c++");
        compiler.args(FLAGS.split(' ').chain(FIBER_FLAGS.split(' '))).args(["-Wno-unknown-pragmas", "-o"]);
        let status = compiler.arg(&unfinished).arg(folder.join("host/emulator.cpp")).status();
        assert!(status.expect("the GPU emulator needs a C++ compiler, `c++`").success());
        fs::rename(unfinished, &library).unwrap();
    }
    library
}
