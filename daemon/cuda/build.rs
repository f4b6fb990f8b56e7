//! With the `cuda` feature, compiles the kernels with the toolkit's nvcc.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.fatbin");
    let status = Command::new("sh").arg("kernels/compile").arg(out).status().expect("sh can be run");
    assert!(status.success(), "the kernels did not compile; the cuda feature needs the toolkit of daemon/cuda/toolkit");
}
