# shellcheck shell=bash disable=SC2034 # the lists are read by the scripts that source this file
# Sourced by the scripts that install what they lack, on Debian and Ubuntu.

PATH=$PATH:/usr/sbin:/sbin

# What `cargo build` needs besides Rust, and what scripts/rxe-vm needs.
build_packages=(gcc libc6-dev)
guest_packages=(busybox-static cpio kmod xz-utils iproute2 ibverbs-providers librdmacm1 rdmacm-utils)

say() { echo "${0##*/}: $*" >&2; }

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# install_packages [COMMAND:]PACKAGE...
# Installs each package that is missing, unless its COMMAND came from elsewhere.
# No service is started, now or at the next boot.
install_packages() {
    local wanted missing=()
    for wanted; do
        [[ $wanted == *:* ]] && command -v "${wanted%:*}" >/dev/null && continue
        [[ $(dpkg-query -Wf '${Status}' "${wanted#*:}" 2>/dev/null) == *'ok installed'* ]] ||
            missing+=("${wanted#*:}")
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        say "this is not Debian or Ubuntu; going on, but it may need the equivalents of: ${missing[*]}"
        return 0
    fi
    say "installing ${missing[*]}"
    if ! as_root bash -euc "$(declare -f install_without_services); install_without_services \"\$@\"" - "${missing[@]}"; then
        say "could not install them; as root, run: apt-get install ${missing[*]}"
        return 1
    fi
}

# Runs as root, in a shell of its own.
install_without_services() {
    local policy=/usr/sbin/policy-rc.d unit
    if [[ ! -e $policy ]]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get -qq update || true # one unreachable source need not stop the rest
    apt-get -qq -o DPkg::Lock::Timeout=300 install --no-remove --no-install-recommends "$@" >/dev/null
    for unit in $(dpkg-query -L "$@" 2>/dev/null | grep '/systemd/system/[^/@]*\.service$'); do
        systemctl --quiet disable "${unit##*/}" 2>/dev/null || true
    done
}

# unpack_package PACKAGE DIRECTORY
# For a package that cannot be installed beside what the machine has: only its files, in DIRECTORY.
unpack_package() {
    [[ -d $2/usr/share/doc/$1 ]] && return 0
    command -v apt-get >/dev/null || return 0
    say "unpacking $1 into $2"
    mkdir -p "$2"
    (cd "$2" && apt-get -qq download "$1" && dpkg-deb --extract "$1"_*.deb . && rm "$1"_*.deb)
}
