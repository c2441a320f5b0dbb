# shellcheck shell=bash
# Sourced, after install.sh, by the scripts that build for the oldest supported glibc.

# use_oldest_glibc TARGET_DIR
# Exports GLIBC_SYSROOT, which the build scripts read, after fetching it from conda-forge if need be.
use_oldest_glibc() {
    local prefix sysroot
    [[ ${GLIBC_SYSROOT-} ]] && return
    prefix=$(realpath -m "$1/glibc-2.28")
    sysroot=$prefix/x86_64-conda-linux-gnu/sysroot
    if [[ ! -e $sysroot/lib64/libgcc_s.so.1 ]]; then
        if ! command -v micromamba >/dev/null; then
            say "WARNING: without micromamba or GLIBC_SYSROOT, this build needs a glibc as new as this machine's"
            return
        fi
        say "fetching glibc 2.28 into $prefix"
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            sysroot_linux-64=2.28 libgcc >&2
        # This machine's own needs this machine's glibc.
        cp "$prefix/lib/libgcc_s.so.1" "$sysroot/lib64"
    fi
    export GLIBC_SYSROOT=$sysroot
}
