//! `RUN --mount`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::ids::Ids;
use gabion_base::{Context, Error, Result, digest, entry, text, tree};
use gabion_image::Draft;
use gabion_image::dockerfile::{CopyInput, CopySource, parse_mode};
use gabion_policy::Access;
use gabion_policy::paths::below;
use gabion_store::{ImageDirectory, RootFilesystem, Stack};

use super::copy::fingerprint;
use super::{Builder, Stage};

/// Each with its other spellings.
const OPTIONS: [(&str, &[&str]); 14] = [
    ("env", &[]),
    ("from", &[]),
    ("gid", &[]),
    ("id", &[]),
    ("mode", &[]),
    ("required", &[]),
    ("ro", &["readonly"]),
    ("rw", &["readwrite"]),
    ("sharing", &[]),
    ("size", &[]),
    ("source", &["src"]),
    ("target", &["dst", "destination"]),
    ("type", &[]),
    ("uid", &[]),
];
/// The name of a bind mount's copy in its draft.
const COPY: &str = "copy";

pub(super) enum Mount {
    Bind {
        source: Rc<CopySource>,
        path: String,
        target: PathBuf,
    },
    Cache {
        name: String,
        target: PathBuf,
        owner: Ids,
        mode: u32,
        access: Access,
    },
    Scratch {
        target: PathBuf,
    },
    /// It has only the placeholder, as a file or a variable.
    Secret {
        placeholder: Option<String>,
        target: Option<PathBuf>,
        variable: Option<String>,
    },
}

/// What has to last as long as the step.
#[derive(Default)]
pub(super) struct Held {
    drafts: Vec<Draft>,
    locks: BTreeMap<String, File>,
}

/// A cache has what earlier steps wrote, so no link in it is followed.
fn make_inner_points(mounts: &[(PathBuf, PathBuf, Access)]) -> std::io::Result<()> {
    for (outer, place, _) in mounts.iter().filter(|(.., access)| *access == Access::ReadWrite) {
        for (source, rest) in
            mounts.iter().filter_map(|(source, target, _)| Some((source, below(target, place)?)))
        {
            let (root, inner) =
                (tree::open_root(outer)?, if source.is_dir() { rest.join("below") } else { rest.to_owned() });
            let (parent, name) = entry::make_parent(root.as_fd(), &inner, 0o755)?;
            (!source.is_dir()).then(|| entry::create((parent.as_fd(), name)));
        }
    }
    Ok(())
}

fn nowhere() -> RootFilesystem {
    RootFilesystem::new(Stack::new([]))
}

impl Builder<'_> {
    pub(super) fn parse_mount(&mut self, stage: &Stage, written: &str) -> Result<Mount> {
        let mut options = BTreeMap::new();
        for option in written.split(',').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, "true"));
            let known =
                OPTIONS.iter().find(|(name, others)| key.eq_ignore_ascii_case(name) || others.contains(&key));
            options.insert(
                known.ok_or_else(|| Error::new(format!("--mount has no option {}", text::escape(key))))?.0,
                value,
            );
        }
        let (option, runtime) =
            (|name: &str| options.get(name).map(|value| (*value).to_owned()), &stage.configuration.config);
        let target = option("target").map(|target| runtime.absolute(&target));
        if target.as_ref().is_some_and(|target| {
            target.iter().nth(1).is_none_or(|first| ["dev", "proc", "sys"].iter().any(|own| first == *own))
        }) {
            return Err(Error::new("a mount cannot be at /, or in /dev, /proc or /sys")
                .fix("give it another target, or set a WORKDIR"));
        }
        let needed = target.clone().ok_or_else(|| Error::new("--mount needs a target"));
        let number = |name: &str| {
            option(name).map_or(Ok(0), |id| {
                id.parse().map_err(|_| Error::new(format!("the mount's {name} is not a number")))
            })
        };
        Ok(match options.get("type").copied().unwrap_or("bind") {
            "bind" => Mount::Bind {
                source: self.source(stage, option("from"))?,
                path: option("source").unwrap_or_default(),
                target: needed?,
            },
            "cache" if options.contains_key("from") => {
                return Err(Error::new("a cache mount with from= is not supported").fix("use type=bind"));
            }
            "cache" => {
                let (target, owner) = (needed?, Ids { uid: number("uid")?, gid: number("gid")? });
                let id = format!("{} {owner:?}", option("id").unwrap_or_else(|| text::path(&target)));
                let name = format!("{}-{}", &digest(id.as_bytes())[..32], self.library.map.key());
                let access =
                    if options.get("ro") == Some(&"true") { Access::ReadOnly } else { Access::ReadWrite };
                Mount::Cache {
                    name,
                    target,
                    owner,
                    mode: option("mode").map_or(Ok(0o755), |mode| parse_mode(&mode, 0, true))?,
                    access,
                }
            }
            "secret" => {
                let name = option("id")
                    .or(option("source"))
                    .or_else(|| Some(target.as_ref()?.file_name()?.to_str()?.to_owned()));
                let name = name.ok_or_else(|| Error::new("a secret mount needs an id"))?;
                let variable = name.replace(['-', '.'], "_");
                let secret =
                    self.run.config.secrets.iter().find(|secret| secret.name.eq_ignore_ascii_case(&variable));
                if secret.is_none() && options.get("required") == Some(&"true") {
                    return Err(Error::new(text::escape(format!("it needs the secret {name}")))
                        .fix(text::escape(format!("add: --secret {}@HOST", variable.to_uppercase()))));
                }
                let usual = || {
                    (!options.contains_key("env")).then(|| runtime.absolute(&format!("/run/secrets/{name}")))
                };
                Mount::Secret {
                    placeholder: secret.map(|secret| secret.placeholder.clone()),
                    target: target.or_else(usual),
                    variable: option("env"),
                }
            }
            "tmpfs" => Mount::Scratch { target: needed? },
            other => {
                return Err(Error::new(format!(
                    "a mount of the type {} is not supported",
                    text::escape(other)
                )));
            }
        })
    }

    /// What of it the step's layer depends on.
    pub(super) fn mount_inputs(&self, mount: &Mount) -> Result<String> {
        let Mount::Bind { source, path, .. } = mount else { return Ok(String::new()) };
        fingerprint(&self.plain_copy(
            &nowhere(),
            vec![CopyInput::Files(source, path.clone())],
            Path::new("/").join(COPY),
        ))
    }

    pub(super) fn prepare_mounts(&mut self, mounts: &[Mount]) -> Result<Held> {
        let (images, map, mut held) = (&self.library.images, self.library.map, Held::default());
        // In one order, so that two builds cannot wait for each other.
        let caches = mounts
            .iter()
            .filter_map(|mount| if let Mount::Cache { name, .. } = mount { Some(name) } else { None });
        for name in caches.collect::<std::collections::BTreeSet<_>>() {
            held.locks.insert(name.clone(), images.lock(name)?);
        }
        let make = |path: &Path, owner: Ids, mode: u32| {
            let made = std::fs::create_dir(path).and_then(|()| {
                let (directory, Ids { uid, gid }) =
                    (tree::open_root(path)?, map.on_host(owner, Ids::of_caller()));
                entry::set_owner((directory.as_fd(), ".".as_ref()), (uid, gid))?;
                Ok(rustix::fs::fchmod(&directory, rustix::fs::Mode::from_raw_mode(mode))
                    .map(|()| directory)?)
            });
            made.cannot_on("make", path)
        };
        for mount in mounts {
            let draft = images.draft()?;
            let inner = draft.0.join("mount");
            let shared = match mount {
                Mount::Bind { source, path, target } => {
                    let (archive, empty) = (draft.0.join("archive"), nowhere());
                    let mut file =
                        std::io::BufWriter::new(File::create_new(&archive).cannot_on("write", &archive)?);
                    self.plain_copy(
                        &empty,
                        vec![CopyInput::Files(source, path.clone())],
                        Path::new("/").join(COPY),
                    )
                    .write(&mut file, true)?;
                    file.flush().and_then(|()| file.rewind()).cannot_on("write", &archive)?;
                    images.unpack_archive(file.get_ref(), &make(&inner, Ids::ROOT, 0o755)?, &empty, map)?;
                    Some((inner.join(COPY), target.clone(), Access::CopyOnWrite))
                }
                Mount::Cache { name, target, owner, mode, access } => {
                    let path = images.store.image_directory(ImageDirectory::Caches).join(name);
                    let directory = tree::open_root(&path).or_else(|_| make(&path, *owner, *mode))?;
                    entry::set_time((directory.as_fd(), ".".as_ref()), gabion_base::Time::now())
                        .cannot_on("use", &path)?;
                    Some((path, target.clone(), *access))
                }
                Mount::Scratch { target } => make(&inner, Ids::ROOT, 0o1777)
                    .map(|_| Some((inner, target.clone(), Access::ReadWrite)))?,
                Mount::Secret { placeholder, target, variable } => {
                    self.run.config.additions.variables.extend(variable.clone().zip(placeholder.clone()));
                    let file = placeholder.as_ref().zip(target.clone());
                    file.map(|(text, target)| self.file_mount(&inner, text, target)).transpose()?
                }
            };
            self.run.config.additions.prepared_mounts.extend(shared);
            held.drafts.push(draft);
        }
        make_inner_points(&self.run.config.additions.prepared_mounts)
            .cannot("make a mount point")
            .map(|()| held)
    }

    pub(super) fn file_mount(
        &self,
        path: &Path,
        text: &str,
        target: PathBuf,
    ) -> Result<(PathBuf, PathBuf, Access)> {
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o555);
        std::fs::write(path, text)
            .and_then(|()| std::fs::set_permissions(path, mode))
            .cannot_on("write", path)?;
        Ok((path.to_owned(), target, Access::ReadOnly))
    }
}
