# shellcheck shell=bash
# Sourced by scripts/test, after install.sh.

# install_node_22 DIRECTORY
# Debian's Node is too old to use io_uring, so this one comes from conda-forge.
install_node_22() {
    local installer
    [[ -x $1/bin/node ]] && return 0
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        say "Node 22 needs micromamba, mamba or conda; without it, its test cannot run"
        return 0
    fi
    say "installing Node 22 into $1"
    rm -rf "$1"
    "$installer" create --quiet --yes --prefix "$(realpath -m "$1")" --override-channels --channel conda-forge nodejs=22
}
