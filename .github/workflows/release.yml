# A tag such as v0.1.0 drafts a release with the static archive and the Debian package.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust and cargo-deny
        run: |
          rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
          cargo install --locked cargo-deny@0.19.0
      - name: Check the licences
        run: cargo deny --locked check licenses sources
      - name: Check that the release's promises are recorded
        run: test -e "tests/releases/${GITHUB_REF_NAME#v}/steps.jsonl"
      - name: Build the packages
        env:
          DEBEMAIL: ${{ vars.DEBEMAIL }}
        run: packaging/build dist
      # This machine restricts user namespaces, so it also tries the AppArmor profile.
      - name: Try the package, away from the checkout
        run: |
          sudo apt-get install --yes --no-install-recommends ./dist/*.deb
          test "v$(gabion --version | cut -d' ' -f2)" = "$GITHUB_REF_NAME"
          cd "$(mktemp -d)"
          gabion run -- touch made
          test ! -e made
          gabion apply
          test -e made
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist

  draft:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- * > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes -- *
