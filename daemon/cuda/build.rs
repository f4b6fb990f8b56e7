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
    let nvcc = env::var_os("CUDA_HOME").map_or("nvcc".into(), |home| PathBuf::from(home).join("bin/nvcc"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.fatbin");
    let status = Command::new(&nvcc)
        .args(["--fatbin", "--std=c++17", "--Werror=all-warnings", "kernels/kernels.cu"])
        // A later GPU's driver compiles the PTX.
        .args(["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]", "-o"])
        .arg(out)
        .status()
        .unwrap_or_else(|error| panic!("the cuda feature needs the CUDA toolkit: {}: {error}", nvcc.display()));
    assert!(status.success(), "nvcc could not compile the kernels");
}
