//! What a sandbox gets of the system, on hosts that are laid out as Debian, Fedora, NixOS and WSL are.
//!
//! Each test makes a root of its own, with the real `/usr` and an `/etc`, `/opt` and `/var` that it fills.

use crate::support::*;

/// Runs `script` in a new root. It can run `gabion` with no privileges, and `inside SCRIPT`.
fn on_new_host(world: &World, script: &str) -> Outcome {
    let prelude = r#"
        top=$(dirname "$HOME"); root=$top/root; mkdir "$root"; mount -t tmpfs -o mode=755 root "$root"; cd "$root"
        mkdir -p etc opt run var/lib old ".$top" mnt
        for name in usr dev proc sys; do mkdir $name; mount --rbind /$name $name; done
        for name in bin sbin lib lib64; do ln -s usr/$name $name; done
        mount --bind "$top" ".$top"
        touch gabion; mount --bind "$GABION" gabion
        cp /etc/passwd /etc/group /etc/ld.so.cache etc
        pivot_root . old; probe syscall $UMOUNT /old $DETACH; cd "$HOME/project"
        gabion() { setpriv --ambient-caps=-all /gabion "$@"; }
        inside() { gabion run -q --rm -- sh -ec "$1"; }
        put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "$2" > "$1"; }
    "#;
    // The program `umount` would refuse an ordinary user.
    let numbers = [("UMOUNT", libc::SYS_umount2.to_string()), ("DETACH", libc::MNT_DETACH.to_string())];
    output(world.command("unshare").envs(numbers).args([
        "--mount",
        "sh",
        "-ec",
        &format!("{prelude}{script}"),
    ]))
}

fn can_make_hosts() -> bool {
    !has_own_kernel() && in_own_namespaces()
}

#[test]
fn what_a_package_installed_is_there_and_nothing_beside_it() {
    if !can_make_hosts() {
        return;
    }
    let script = r#"
        put /etc/tool/tool.conf 'colour = red
password = hush
mirror = https://me:hush@mirror.test/'
        put /etc/tool/private.conf hush; chmod 640 /etc/tool/private.conf
        put /etc/tool/server.key hush
        put /etc/tool/local.conf hush
        put /etc/own.conf hush
        put /etc/hostname hush
        ln -s ../own.conf /etc/tool/link
        put /opt/maker/app/run app; put /opt/maker/app/licence hush; put /opt/maker/app/app.ini 'token = hush'
        put /opt/other/notes hush
        put /var/lib/tool/table table; touch -d @1000000000 /var/lib/tool/table
        put /var/lib/tool/history hush
        mkdir -p /var/lib/dpkg/info
        printf '%s\n' /. /etc/hostname /etc/tool /etc/tool/tool.conf /etc/tool/private.conf /etc/tool/server.key /etc/tool/link \
            /opt/maker /opt/maker/app /opt/maker/app/run /opt/maker/app/app.ini \
            /var/lib/tool /var/lib/tool/table /var/lib/tool/history > /var/lib/dpkg/info/tool.list
        inside 'cat /etc/tool/tool.conf /opt/maker/app/run /var/lib/tool/table; grep -Rs hush /etc/[a-ln-z]* /opt /var/lib /run/packages || true'
        inside 'touch /etc/tool/tool.conf' 2> /dev/null && exit 1

        echo 'size = 2' >> /etc/tool/tool.conf
        inside 'tail -n 1 /etc/tool/tool.conf'
        gabion run -q --rm --mount /etc/tool/local.conf -- grep -c '' /etc/tool/local.conf /etc/tool/tool.conf
        gabion run -q --rm --hide /etc/tool/tool.conf -- sh -c 'cat /etc/tool/tool.conf /run/packages/etc/tool/tool.conf || true' 2> /dev/null
        gabion why /etc/tool/tool.conf | grep -c 'a package installed it'
    "#;
    assert_eq!(
        on_new_host(&World::new(), script).ok(),
        "colour = red\npassword = REDACTED\nmirror = https://mirror.test/\napp\ntable\n\
         size = 2\n/etc/tool/local.conf:1\n/etc/tool/tool.conf:4\n1\n"
    );
}

/// Since release 44, Fedora has its bundle of CAs only in the directory that update-ca-trust(8) extracts to.
#[test]
fn fedoras_certificates_and_packages_are_found() {
    if !can_make_hosts() {
        return;
    }
    let script = r#"
        gabion doctor | grep -c 'no CAs were found'
        put /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem '-----BEGIN CERTIFICATE-----
RmVkb3Jh
-----END CERTIFICATE-----'
        put /etc/pki/tls/private/localhost.key hush
        gabion doctor | grep 'no CAs were found' && exit 1
        KEY=made-up-key-123 gabion run -q --rm --secret KEY@api.test -- sh -ec '
            grep -c RmVkb3Jh "$SSL_CERT_FILE"
            grep -c BEGIN /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
            test ! -e /etc/pki/tls/private'

        put /etc/rpm/macros '%_dbpath /var/lib/rpm'
        put ~/tool.spec 'Name: tool
Version: 1
Release: 1
Summary: A tool
License: MIT
BuildArch: noarch
AutoReqProv: no
%description
%install
mkdir -p %{buildroot}/etc; touch %{buildroot}/etc/tool.conf %{buildroot}/etc/tool.state
%files
%config /etc/tool.conf
%ghost /etc/tool.state'
        rpmbuild --quiet --define "_tmppath $HOME" --define '__os_install_post %{nil}' -bb ~/tool.spec > /dev/null
        rpm --install --justdb --nodeps ~/rpmbuild/RPMS/noarch/*.rpm > /dev/null
        put /etc/tool.conf settings; put /etc/tool.state hush
        inside 'cat /etc/tool.*'
    "#;
    assert_eq!(on_new_host(&World::new(), script).ok(), "1\n1\n2\nsettings\n");
}

/// NixOS builds `/etc` in the store, points `/etc/static` at it, and links each file through that.
#[test]
fn nixoss_links_into_the_store_lead_somewhere() {
    if !can_make_hosts() {
        return;
    }
    let script = r#"
        etc=/nix/store/a-etc/etc
        put /nix/store/b-cacert/ca-bundle.crt bundle; put /nix/store/c-tool.conf settings; put /nix/store/d-hosts hush
        put /nix/store/e-system/sw/bin/tool '#!/bin/sh
echo tool'
        chmod +x /nix/store/e-system/sw/bin/tool; ln -s /nix/store/e-system /run/current-system
        mkdir -p $etc/ssl/certs $etc/tool /etc/ssl/certs /etc/tool; ln -s $etc /etc/static
        link() { ln -s "/nix/store/$2" "$etc/$1"; ln -s "/etc/static/$1" "/etc/$1"; }
        link ssl/certs/ca-certificates.crt b-cacert/ca-bundle.crt; link tool/tool.conf c-tool.conf; link hosts d-hosts
        put /etc/nixos/configuration.nix hush
        PATH=/run/current-system/sw/bin:$PATH
        inside 'cat /etc/ssl/certs/ca-certificates.crt /etc/tool/tool.conf; tool; grep -q localhost /etc/hosts; test ! -e /etc/nixos'
    "#;
    assert_eq!(on_new_host(&World::new(), script).ok(), "bundle\nsettings\ntool\n");
}

/// WSL mounts each drive under `/mnt`, and appends Windows' `PATH` to the user's.
#[test]
fn windows_directories_on_wsls_path_are_not_shared() {
    if !can_make_hosts() {
        return;
    }
    let script = r#"
        mkdir /mnt/c /mnt/d /mnt/data
        mount -t tmpfs 'C:\' /mnt/c; mount -t tmpfs drvfsD0 /mnt/d; mount -t tmpfs data /mnt/data
        put /mnt/c/Windows/system32/cmd.exe ''; put '/mnt/d/Program Files/bin/code' ''; put /mnt/data/bin/tool ''
        PATH="$PATH:/mnt/data/bin:/mnt/c/Windows/system32:/mnt/c/Windows:/mnt/d/Program Files/bin"
        inside 'find /mnt -type f'
        gabion run -q --rm --mount /mnt/c/Windows -- ls /mnt/c/Windows
    "#;
    assert_eq!(on_new_host(&World::new(), script).ok(), "/mnt/data/bin/tool\nsystem32\n");
}
