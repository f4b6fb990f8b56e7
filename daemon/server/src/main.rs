//! An inference server whose prefix cache is declared, enforced and measured.

fn main() {}
