//! An image in the place of the host's system and tools.
//!
//! The rest of a view stays in the host's paths. [`Inside::place`] says where those are in the image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::accounts::{Account, LARGEST_LIST};
use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::{self, below, is_within};
use gabion_store::{Base, Rooted};
use gabion_survey::holds_only_certificates;

use super::links::Links;
use super::{Cover, Reason, Request, Role, View, dotfiles, system};

pub const WORKSPACE: &str = "/workspace";
/// For a user that the image gives none.
const SPARE_HOME: &str = "/home/user";
const SUDO: &str = include_str!("sudo.sh");

pub struct Inside {
    pub base: Base,
    /// The image's own layers.
    pub root: Rooted,
    pub account: Account,
    pub home: PathBuf,
    /// Paths of the host, each with its place. The first that holds a path counts.
    places: Vec<(PathBuf, PathBuf)>,
    /// By their paths inside, each with its mode. They stand over the image's own.
    pub files: BTreeMap<PathBuf, (u32, Vec<u8>)>,
    pub symlinks: BTreeMap<PathBuf, PathBuf>,
    /// Those that have to be there.
    pub directories: Vec<PathBuf>,
    /// Where commands start.
    pub directory: PathBuf,
    /// The CAs that the user's tools name.
    pub names_certificates: bool,
}

pub fn account_in(root: &Rooted, user: &str) -> Result<Account> {
    let groups = if user.contains(':') { root.read("etc/group", LARGEST_LIST) } else { Vec::new() };
    Account::find(user, &root.read("etc/passwd", LARGEST_LIST), &groups)
}

/// Whether it is on the image's `PATH`.
pub fn has_program(base: &Base, root: &Rooted, name: &Path) -> bool {
    let search_path = base.environment.iter().rev().find_map(|entry| entry.strip_prefix("PATH="));
    let mut directories = search_path.unwrap_or(super::DEFAULT_PATH).split(':');
    directories.any(|directory| root.has(&Path::new(directory).join(name)))
}

impl Inside {
    pub fn place(&self, path: &Path) -> PathBuf {
        let moved = self.places.iter().find_map(|(from, to)| Some(paths::join(to, below(path, from)?)));
        moved.unwrap_or_else(|| path.to_owned())
    }

    /// For a path that the user gave as it is inside.
    pub(super) fn as_on_host(&self, path: &Path) -> PathBuf {
        let project = self.places.iter().find(|(_, to)| to == Path::new(WORKSPACE)).map(|(from, _)| from);
        let project = project.or(self.symlinks.get(Path::new(WORKSPACE)));
        let found = project.zip(below(path, Path::new(WORKSPACE)));
        found.map_or_else(|| path.to_owned(), |(project, rest)| paths::join(project, rest))
    }

    /// For paths of the host's that settings, links and the user's own shell hand in.
    pub(super) fn link_home(&mut self, host_home: &Path) {
        let is_in_use = self.places.iter().any(|(_, place)| is_within(place, host_home));
        if !self.root.has(host_home) && !is_in_use && self.place(host_home) == self.home {
            self.symlinks.insert(host_home.to_owned(), self.home.clone());
        }
    }

    fn offer(&mut self, path: &str, mode: u32, content: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), (mode, content.into()));
    }

    fn add_system(&mut self, request: &Request<'_>) {
        for (name, content) in system::network_files(request) {
            self.offer(&format!("/etc/{name}"), 0o644, content);
        }
        if !self.root.has(Path::new("/etc/mtab")) {
            self.symlinks.insert("/etc/mtab".into(), "/proc/self/mounts".into());
        }
        let (is_root, is_single) = (self.account.ids.uid == 0, self.base.map == IdMap::Single);
        if is_single && self.root.is_directory(Path::new("etc/apt/apt.conf.d")) {
            // It checks that it has really become another user.
            self.offer("/etc/apt/apt.conf.d/00gabion", 0o644, "APT::Sandbox::User \"root\";\n");
        }
        let is_step = request.additions.is_step;
        let has_sudo = || self.root.has(Path::new("/usr/bin/sudo"));
        if (is_single && has_sudo())
            || (!is_step && (is_root || is_single) && !has_sudo() && self.root.has(Path::new("/bin/sh")))
        {
            self.offer("/usr/bin/sudo", 0o755, SUDO);
        } else if request.identity.kernel == gabion_jail::Kernel::Gvisor
            && has_sudo()
            && !self.base.has_host_tools
        {
            self.offer("/usr/bin/sudo", 0o4755, request.own_sudo);
        }
        if !is_step && !self.root.has(Path::new("/etc/gitconfig")) {
            // The project may be another user's than the one who runs git.
            self.offer("/etc/gitconfig", 0o644, "[safe]\n\tdirectory = *\n");
        }
    }
}

/// To be called once the project has been added.
pub(super) fn add(view: &mut View, request: &Request<'_>, base: &Base, links: &Links<'_>) -> Result<()> {
    let (root, is_step) = (request.store.rooted(&[], &base.layers)?, request.additions.is_step);
    let own =
        request.past.areas.iter().find(|area| area.target == Path::new("/")).map(|area| &area.layers[..]);
    let account = match own.filter(|own| !own.is_empty()) {
        Some(own) => account_in(&request.store.rooted(own, &base.layers)?, &base.user)
            .or_else(|_| account_in(&root, &base.user)),
        None => account_in(&root, &base.user),
    }?;
    let home = account.home.as_deref().map(paths::normalize).filter(|home| is_step || home != Path::new("/"));
    let is_shared = view.shares.iter().any(|share| share.role == Role::Workspace);
    // The settings that go in there must not end up in the project.
    let home = home.filter(|home| !is_shared || !is_within(home, Path::new(WORKSPACE)));
    let home = home.unwrap_or_else(|| if is_step { "/" } else { SPARE_HOME }.into());
    for path in [&home].into_iter().chain(&base.directory) {
        root.resolve(path).cannot("follow the image's home or working directory")?;
    }
    if is_shared && request.workspace == Path::new("/") {
        return Err(Error::new("the whole host cannot be the workspace of an image").fix("choose a project"));
    }
    let mut inside = Inside {
        directory: base
            .directory
            .clone()
            .unwrap_or_else(|| if is_shared { WORKSPACE.into() } else { home.clone() }),
        directories: base
            .volumes
            .iter()
            .filter(|path| root.resolve(path).is_ok())
            .cloned()
            .chain(["/tmp".into()])
            .collect(),
        base: base.clone(),
        root,
        account,
        home,
        places: request
            .additions
            .of_step
            .iter()
            .map(|(_, target, _)| (target.clone(), target.clone()))
            .collect(),
        files: BTreeMap::new(),
        symlinks: BTreeMap::new(),
        names_certificates: false,
    };
    match &view.outer {
        // Git finds the rest of its repository by paths that have to stay as they are.
        Some((top, common)) => {
            let kept = [request.workspace, common, &top.join(".git")].map(Path::to_owned);
            inside.places.extend(kept.map(|path| (path.clone(), path)));
            inside.symlinks.extend(
                (request.workspace != Path::new(WORKSPACE))
                    .then(|| (WORKSPACE.into(), request.workspace.into())),
            );
        }
        None => inside.places.extend(is_shared.then(|| (request.workspace.into(), WORKSPACE.into()))),
    }
    inside.places.extend([&view.home, request.home].map(|home| (home.to_owned(), inside.home.clone())));
    inside
        .directories
        .extend([inside.directory.clone()].into_iter().chain((!is_step).then(|| inside.home.clone())));
    inside.add_system(request);
    add_settings(view, &mut inside, request, links);
    // The image has its own of the host's settings.
    for path in ["/usr/etc", "/usr/local/etc"]
        .map(Path::new)
        .into_iter()
        .filter(|path| base.has_host_tools && path.exists())
    {
        view.covers.insert(path.to_owned(), Cover::Hidden(Reason::Private));
    }
    view.image = Some(inside);
    Ok(())
}

/// What is hidden or pinned in a share has to move together with it.
pub(super) fn check_shares(view: &View) -> Result<()> {
    let Some(inside) = &view.image else { return Ok(()) };
    for share in view.shares.iter().filter(|share| share.role == Role::Mount) {
        let stays = |(from, to): &&(PathBuf, PathBuf)| {
            below(from, &share.target).is_none_or(|rest| {
                paths::join(&inside.place(&share.target), rest) == *to || *from == share.target
            })
        };
        if let Some((from, to)) = inside.places.iter().find(|place| !stays(place)) {
            let [target, from, to] = [&share.target, from, to].map(|path| text::path(path));
            return Err(Error::new(format!(
                "cannot mount at {target}: it would hold {from}, which in an image is at {to}"
            ))
            .fix("give it a place of its own, as in --mount SRC:/mnt/src"));
        }
    }
    Ok(())
}

/// The user's name for git, and their mirrors and CAs, wherever the image has no such file.
fn add_settings(view: &mut View, inside: &mut Inside, request: &Request<'_>, links: &Links<'_>) {
    let mut own = View { home: view.home.clone(), ..View::default() };
    dotfiles::add_files(&mut own, request, links);
    let is_step = request.additions.is_step;
    let has_home = !is_step || inside.root.has(&inside.home);
    let is_wanted = |path: &PathBuf| {
        let has_place =
            if is_within(path, &view.home) { has_home } else { is_within(path, Path::new("/etc")) };
        let is_taken = || inside.root.has(&inside.place(path)) || inside.files.contains_key(path);
        has_place && !is_taken()
    };
    let lacking = own.named_certificates.iter().filter(|path| !inside.root.has(&inside.place(path)));
    let bundles =
        lacking.filter(|path| links.resolve(path).is_ok_and(|real| holds_only_certificates(&real.path)));
    let bundles = bundles.filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?)));
    let files: Vec<_> = own.files.into_iter().filter(|(path, _)| is_wanted(path)).chain(bundles).collect();
    let is_below_home = |(link, _): &(PathBuf, PathBuf)| below(link, &view.home).is_some() && is_wanted(link);
    view.symlinks = own.symlinks.into_iter().filter(is_below_home).collect();
    if files.iter().any(|(_, content)| {
        memchr::memmem::find(content, request.home.as_os_str().as_encoded_bytes()).is_some()
    }) {
        inside.link_home(request.home);
    }
    view.files.extend(files);
    let is_named = |name: &&str| std::env::var_os(name).is_some();
    inside.names_certificates =
        !own.named_certificates.is_empty() || dotfiles::CA_VARIABLES.iter().any(is_named);
    view.named_certificates = own.named_certificates;
}
