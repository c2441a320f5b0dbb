//! For the build scripts: links against the glibc under `GLIBC_SYSROOT`, if that is set, so that the
//! result runs on machines older than the builder's. `scripts/lib/glibc.sh` fetches one.

pub fn link() {
    println!("cargo::rerun-if-env-changed=GLIBC_SYSROOT");
    let Some(root) = std::env::var("GLIBC_SYSROOT").ok().filter(|root| !root.is_empty()) else {
        return;
    };
    for argument in [
        format!("-L{root}/usr/lib64"),
        format!("-L{root}/lib64"),
        format!("--sysroot={root}"),
        // Debian's gcc takes the builder's own start files, whatever the sysroot.
        format!("-B{root}/usr/lib64"),
        // A function that this glibc lacks must fail the build, not the user's program.
        "-Wl,--no-undefined".into(),
    ] {
        println!("cargo::rustc-link-arg={argument}");
    }
}
