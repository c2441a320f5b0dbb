# shellcheck shell=bash disable=SC2034 # the scripts that source this file read its variables
# Sourced by scripts/demo and scripts/bench.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=scripts/lib/install.sh
source "$root/scripts/lib/install.sh"

measuring_packages=(python3 sockperf iproute2 util-linux)
library=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")/release/libkeelgram.so
python=$(PATH=/usr/bin:$PATH command -v python3 || echo /usr/bin/python3)
export PYTHONPATH=$root/scripts

build_library() {
    install_packages "${build_packages[@]}"
    say "building the library"
    cargo build --locked --release --manifest-path "$root/Cargo.toml"
}
