# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the repository.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
export PATH=$PATH:/usr/sbin:/sbin:$PWD/target/tools/bin

say() { echo "${0##*/}: $*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    have sudo || die "this needs root: run it as root, or as a user who has sudo"
    sudo --preserve-env=http_proxy,https_proxy,no_proxy -- "$@"
  fi
}

test_packages() { grep '^[a-z0-9]' scripts/lib/test-packages; }

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]; }

# Installs those of the named packages that are missing.
install_packages() {
  if ! have apt-get; then
    say "no apt here: make sure that you have the equals of these Debian packages: $*"
    return
  fi
  local package missing=()
  for package; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  as_root unshare --mount scripts/lib/install-without-services "${missing[@]}" </dev/null
}

# Prints the mirror and the suite of the machine's own distribution, as apt knows them.
apt_source() {
  # shellcheck disable=SC2016 # apt expands these
  apt-get indextargets --format '$(REPO_URI) $(CODENAME) $(RELEASE) $(ORIGIN)' \
    'Identifier: Packages' 'Component: main' |
    awk '$4 ~ /^(Debian|Ubuntu)$/ && $2 $3 !~ /-/ && !found++ { print $1, $2 }'
}

# Fetches apt's lists if the machine has none, as in a fresh container.
need_apt_lists() {
  have apt-get || die "this step needs apt: run it on Debian or Ubuntu"
  [[ -n $(apt_source) ]] || as_root apt-get update -qq
  [[ -n $(apt_source) ]] || die "apt's sources name no Debian or Ubuntu mirror with a main component"
}
