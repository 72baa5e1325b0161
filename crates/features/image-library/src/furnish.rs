//! Makes an image what programs written for E2B expect: one with `user`, a home and a `sudo`. Nothing is run.

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::accounts::{Account, MAX_ACCOUNT_FILE_SIZE};
use gabion_base::ids::Ids;
use gabion_base::{Result, Time};
use gabion_image::layer::{Kind, Member, Packer};
use gabion_image::{Configuration, Image};
use gabion_policy::image::Reference;
use gabion_sandbox::config::{SERVED_HOME, SUDO};
use gabion_store::RootFilesystem;
use gabion_view::{DEFAULT_PATH, system_settings};

use crate::library::Library;

pub const USER: &str = "user";
pub const HOME: &str = SERVED_HOME;
/// Outside `/usr`, where set-id programs of the host's must not work.
const SUDO_PATH: &str = "/opt/gabion/bin/sudo";
/// So that the same host or image comes to the same layer.
const MADE: Time = Time(1_700_000_000_000_000_000);
const MAX_SETTING_SIZE: u64 = 8 << 20;
/// Of the host's `/usr/local`. Nothing can be added to a directory that is only the host's.
const MAX_OPENED: usize = 400;
const PROFILE: &str =
    "for script in /etc/profile.d/*.sh; do\n  [ -r \"$script\" ] && . \"$script\"\ndone\nunset script\n";

/// For `su` and `runuser`.
const ONLY_ROOT_SWITCHES: &str =
    "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n";

#[derive(Default)]
struct Furniture(BTreeMap<PathBuf, (Member, Vec<u8>)>);

impl Furniture {
    fn add(&mut self, path: impl AsRef<Path>, kind: Kind, mode: u32, content: Vec<u8>) {
        let path = path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()).to_owned();
        let member = Member { kind, mode, modified: MADE, ..Member::directory(path.clone(), Ids::ROOT) };
        self.0.insert(path, (member, content));
    }

    fn directory(&mut self, path: impl AsRef<Path>, mode: u32) {
        self.add(path, Kind::Directory, mode, Vec::new());
    }

    fn file(&mut self, path: impl AsRef<Path>, mode: u32, content: impl Into<Vec<u8>>) {
        let content = content.into();
        self.add(path, Kind::File(content.len() as u64), mode, content);
    }

    fn link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        self.add(path, Kind::Symlink(target.into()), 0o777, Vec::new());
    }

    fn add_home(&mut self, owner: Ids) {
        self.directory(HOME, 0o755);
        self.0.get_mut(Path::new(&HOME[1..])).into_iter().for_each(|(member, _)| member.owner = owner);
    }

    /// Only what every user of the host may read.
    fn copy(&mut self, from: &Path, to: &Path) {
        let Some(about) = from.symlink_metadata().ok().filter(|about| about.mode() & 0o004 != 0) else {
            return;
        };
        if about.is_dir() && about.mode() & 0o001 != 0 {
            self.directory(to, 0o755);
            let names =
                std::fs::read_dir(from).into_iter().flatten().flatten().map(|entry| entry.file_name());
            names.for_each(|name| self.copy(&from.join(&name), &to.join(name)));
        } else if let Ok(target) = std::fs::read_link(from) {
            self.link(to, target);
        } else if let Some(Ok(content)) =
            (about.is_file() && about.len() <= MAX_SETTING_SIZE).then(|| std::fs::read(from))
        {
            self.file(to, about.mode() & 0o755, content);
        }
    }

    fn add_host(&mut self) {
        let (shared, links) = system_settings();
        shared.iter().for_each(|(from, to)| self.copy(from, to));
        links.into_iter().for_each(|(link, target)| self.link(link, target));
        let (mut next, mut opened) = (VecDeque::from([PathBuf::from("/usr/local")]), 0);
        while opened < MAX_OPENED
            && let Some(path) = next.pop_front()
        {
            if path.symlink_metadata().is_ok_and(|about| about.is_dir() && about.mode() & 0o005 == 0o005) {
                let mut inner: Vec<_> = std::fs::read_dir(&path)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .collect();
                inner.sort_unstable();
                next.extend(
                    inner
                        .into_iter()
                        .filter(|inner| inner.iter().count() <= 6 && !inner.ends_with("local/etc")),
                );
                self.directory(path, 0o755);
                opened += 1;
            }
        }
        let usual = "mnt opt run srv usr/bin usr/include usr/lib usr/local/bin usr/local/lib usr/share var/cache var/lib var/log";
        usual.split(' ').for_each(|path| self.directory(path, 0o755));
        [("root", 0o700), ("tmp", 0o1777), ("var/tmp", 0o1777)]
            .into_iter()
            .for_each(|(path, mode)| self.directory(path, mode));
        self.link("usr/bin/sudo", SUDO_PATH);
        if !Path::new("/usr/bin/python").exists() && Path::new("/usr/bin/python3").exists() {
            self.link("opt/gabion/bin/python", "/usr/bin/python3");
        }
        let users = format!(
            "root:x:0:0:root:/root:/bin/bash\n{USER}:x:1000:1000::{HOME}:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n"
        );
        self.file("etc/passwd", 0o644, users);
        self.file("etc/group", 0o644, format!("root:x:0:\n{USER}:x:1000:\nnogroup:x:65534:\n"));
        self.file("etc/nsswitch.conf", 0o644, "passwd: files\ngroup: files\nhosts: files dns\n");
        self.file("etc/profile", 0o644, PROFILE);
        self.file("etc/pam.d/other", 0o644, ONLY_ROOT_SWITCHES);
        self.add_home(Ids::ORDINARY);
    }

    fn add_to(&mut self, root: &RootFilesystem) {
        let [users, groups, shadow, profile] = ["passwd", "group", "shadow", "profile"]
            .map(|name| root.read(Path::new("etc").join(name), MAX_ACCOUNT_FILE_SIZE));
        let listed = Account::find(USER, &users, &groups).ok();
        if listed.is_none() {
            // It comes first, so that it names the id even where the image has another user with it.
            let before = |line: String, rest: &[u8]| [line.as_bytes(), rest].concat();
            let shell = if root.has(Path::new("/bin/bash")) { "/bin/bash" } else { "/bin/sh" };
            self.file("etc/passwd", 0o644, before(format!("{USER}:x:1000:1000::{HOME}:{shell}\n"), &users));
            self.file("etc/group", 0o644, before(format!("{USER}:x:1000:\n"), &groups));
            self.file("etc/shadow", 0o600, before(format!("{USER}:*:19000:0:99999:7:::\n"), &shadow));
        }
        if !root.has(Path::new(HOME)) {
            self.add_home(listed.map_or(Ids::ORDINARY, |account| account.ids));
        }
        if root.has(Path::new("/usr/bin/sudo")) {
            self.file("etc/sudoers.d/gabion", 0o440, format!("{USER} ALL=(ALL:ALL) NOPASSWD: ALL\n"));
        } else {
            self.link("usr/bin/sudo", SUDO_PATH);
        }
        // Commands run in a login shell, and most systems' profile would throw the image's PATH away.
        if !profile.is_empty() && !root.has(Path::new("/etc/profile.d/00-gabion.sh")) {
            self.file("etc/profile", 0o644, [b"gabion_path=$PATH\n", &profile[..]].concat());
            self.file("etc/profile.d/00-gabion.sh", 0o644, "PATH=${gabion_path:-$PATH}\nunset gabion_path\n");
        }
    }
}

impl Library<'_> {
    /// Without an image to start from, it is one that lies over the host's `/usr`.
    pub fn furnish(&self, from: Option<Image>, name: &Reference) -> Result<Image> {
        let mut furniture = Furniture::default();
        let (mut configuration, mut layers) = match from {
            Some(Image { configuration, layers, .. }) => {
                furniture.add_to(&self.images.store.rooted(&[], &self.unpack(&layers, self.map)?)?);
                (configuration, layers)
            }
            None => {
                furniture.add_host();
                let mut configuration = Configuration::empty();
                configuration
                    .config
                    .set_variable("PATH", &format!("/opt/gabion/bin:{DEFAULT_PATH}:{HOME}/.local/bin"));
                configuration.config.set_variable("LANG", "C.UTF-8");
                // The system that pip would guard is the sandbox's own.
                configuration.config.set_variable("PIP_BREAK_SYSTEM_PACKAGES", "1");
                (configuration, Vec::new())
            }
        };
        furniture.file(SUDO_PATH, 0o4755, SUDO);
        furniture.link("usr/local/bin/sudo", SUDO_PATH);
        layers.push(self.images.make_layer(|out| {
            let mut packer = Packer::new(out, self.images.layer_limit);
            for (member, content) in furniture.0.values() {
                packer.add(member, matches!(member.kind, Kind::File(_)).then_some(&mut &content[..]))?;
            }
            packer.finish()
        })?);
        configuration.note("gabion serve", true, MADE);
        (configuration.config.user, configuration.config.working_dir) = (USER.to_owned(), HOME.to_owned());
        configuration.config.on_build.clear();
        self.keep(self.images.assemble(configuration, &layers)?, std::slice::from_ref(name))
    }

    /// Whether the image has this file.
    pub fn has(&self, image: &Image, path: &str) -> Result<bool> {
        Ok(self.images.store.rooted(&[], &self.unpack(&image.layers, self.map)?)?.has(Path::new(path)))
    }
}
