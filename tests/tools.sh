# shellcheck shell=bash
# Installs what tests/run and tests/bench need, on Debian and Ubuntu.

sudo=()
[[ $EUID == 0 ]] || sudo=(sudo)

heading() { printf '\n==== %s, after %s s\n' "$*" "$SECONDS"; }

apt_install() {
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove "$@"
}

# The address from which this machine gets its own distribution's packages.
mirror_of() {
  # shellcheck disable=SC2016
  apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
    awk -v release="$1" '$1 == release && !found++ { print $2 }'
}

# Debian 12 lacks it, and rattler is the client of conda-forge that PyPI has.
install_micromamba() {
  local temporary
  temporary=$(mktemp -d)
  /usr/bin/python3 -m venv "$temporary"
  "$temporary/bin/pip" install --quiet --disable-pip-version-check py-rattler==0.30.0
  "$temporary/bin/python" - "$temporary/conda" << 'PYTHON'
import asyncio, sys, rattler
async def fetch():
    found = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, sys.argv[1], show_progress=False)
asyncio.run(fetch())
PYTHON
  "${sudo[@]}" install "$temporary/conda/bin/micromamba" /usr/local/bin
  rm -rf "$temporary"
}

# Debian 12's own is too old for the agents.
install_node() {
  "${sudo[@]}" "$(command -v micromamba)" create --quiet --yes --prefix /usr/local/lib/node --channel conda-forge 'nodejs=22'
  "${sudo[@]}" ln -s /usr/local/lib/node/bin/{node,npm,npx} /usr/local/bin
}

# Reftables need 2.45, which is newer than Debian 12's own.
install_git() {
  "${sudo[@]}" "$(command -v micromamba)" create --quiet --yes --prefix /usr/local/lib/git --channel conda-forge 'git>=2.45'
  "${sudo[@]}" ln -s /usr/local/lib/git/bin/git /usr/local/bin
  hash -r
}

install_kubernetes() {
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge 'kubernetes-'{server,client}'>=1.33' etcd
}

make_wasm_guests() {
  apt_install "libclang-rt-$(clang -dumpversion | cut -d. -f1)-dev-wasm32"
  tests/wasm-guests "$1"
}

install_packages() {
  local missing=() need
  for need in cc:gcc make:make patch:patch wget:wget git:git curl:curl openssl:openssl ip:iproute2 newuidmap:uidmap \
    javac:default-jdk-headless go:golang-go shellcheck:shellcheck \
    strace:strace mmdebstrap:mmdebstrap mke2fs:e2fsprogs docker-registry:docker-registry umoci:umoci skopeo:skopeo \
    runc:runc setfattr:attr setcap:libcap2-bin clang:clang wasm-ld:lld fakeroot:fakeroot \
    tree:tree rg:ripgrep xxd:xxd column:bsdextrautils bzip2:bzip2 gawk:gawk envsubst:gettext-base uuidgen:uuid-runtime \
    jq:jq rpmbuild:rpm sqlite3:sqlite3 bwrap:bubblewrap readelf:binutils xz:xz-utils tini:tini nft:nftables htpasswd:apache2-utils; do
    PATH=$PATH:/usr/sbin command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
  done
  /usr/bin/python3 -c 'import ensurepip' 2> /dev/null || missing+=(python3-venv)
  [[ -e /usr/bin/pip ]] || missing+=(python3-pip)
  dpkg -s wasi-libc &> /dev/null || missing+=(wasi-libc)
  dpkg -s busybox-static &> /dev/null || missing+=(busybox-static)
  [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || missing+=(debian-archive-keyring)
  "${sudo[@]}" apt-get update -qq || echo "some package lists could not be updated"
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  command -v micromamba > /dev/null || install_micromamba
  command -v node > /dev/null || install_node
  [[ $(git init -h || true) == *ref-format* ]] || install_git
  node -e 'process.exit(+(parseInt(process.versions.node) < 20))' || { echo "upgrade Node to 20 or later" >&2; exit 1; }
  command -v qemu-system-x86_64 > /dev/null && command -v runsc > /dev/null && return
  local release
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  [[ $release == bookworm ]] || { apt_install qemu-system-x86 runsc; return; }
  # Debian 12's own are too old.
  echo "deb $(mirror_of "$release") $release-backports main" |
    "${sudo[@]}" tee /etc/apt/sources.list.d/gabion-backports.list > /dev/null
  "${sudo[@]}" apt-get update -qq || true
  apt_install -t "$release-backports" qemu-system-x86 runsc
}
