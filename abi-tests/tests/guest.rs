//! The library as a guest: the program's processes, privileges, sandbox and tools are its own.

use harness::{build_c, cases};

fn compare(name: &str) {
    let program = build_c(&format!("abi-tests/cases/{name}.c"), name, &[]);
    cases::compare_with_kernel(|host| host.command(&program));
}

#[test]
fn processes() {
    compare("processes");
}
