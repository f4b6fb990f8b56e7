use std::process::Command;

#[test]
fn the_operator_does_not_wait_for_stderr() {
    // It logs that it finds no cluster, and fails.
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvlodge-operator"));
    command.args(["--daemon-image", "kvlodge"]);
    command.env_clear().env("KUBECONFIG", "/no/cluster/here").env("RUST_LOG", "trace");
    kvlodge_tests::assert_fails_without_stderr(&mut command);
}
