//! Parses the value of `RUN --mount`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::ids::Ids;
use gabion_base::{Error, Result, digest, text};
use gabion_image::RunConfig;
use gabion_image::dockerfile::{CopySource, parse_boolean, parse_mode};
use gabion_policy::Access;

use super::{Builder, Stage};

/// The names of the options, each with its other spellings.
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

pub(super) enum Mount {
    Bind {
        source: Rc<CopySource>,
        path: String,
        target: PathBuf,
        access: Access,
    },
    Cache {
        name: String,
        target: PathBuf,
        owner: Ids,
        mode: u32,
        access: Access,
    },
    Tmpfs {
        target: PathBuf,
        access: Access,
    },
    /// The step gets only the secret's placeholder, as a file or a variable.
    Secret {
        placeholder: Option<String>,
        target: Option<PathBuf>,
        variable: Option<String>,
    },
}

/// The options of one mount.
struct MountOptions<'a> {
    /// The values, by the options' names in [`OPTIONS`].
    values: BTreeMap<&'static str, &'a str>,
    /// What the last `ro` or `rw` says.
    is_read_only: bool,
}

impl<'a> MountOptions<'a> {
    fn parse(flag: &'a str) -> Result<Self> {
        let mut options = Self { values: BTreeMap::new(), is_read_only: false };
        for option in flag.split(',').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, "true"));
            let key = key.to_ascii_lowercase();
            let known =
                OPTIONS.iter().find(|(name, aliases)| key == *name || aliases.contains(&key.as_str()));
            let Some((name, _)) = known else {
                return Err(Error::new(format!("--mount has no option {}", text::escape(key))));
            };
            match *name {
                "ro" => options.is_read_only = parse_boolean(&key, value)?,
                "rw" => options.is_read_only = !parse_boolean(&key, value)?,
                _ => {
                    options.values.insert(*name, value);
                }
            }
        }
        Ok(options)
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.values.get(name).copied()
    }

    /// Returns the step's access to the mount, which is `writable` unless the options make it read-only.
    fn access(&self, writable: Access) -> Access {
        if self.is_read_only { Access::ReadOnly } else { writable }
    }

    /// Returns the mount's place, which is the working directory by default.
    fn target(&self, run_config: &RunConfig) -> Result<PathBuf> {
        let target = run_config.absolute(self.get("target").unwrap_or_default());
        check_target(&target)?;
        Ok(target)
    }

    /// Returns the value of `uid` or `gid`, which is 0 by default.
    fn id(&self, name: &str) -> Result<u32> {
        let Some(value) = self.get(name) else { return Ok(0) };
        value.parse().map_err(|_| Error::new(format!("the mount's {name} is not a number")))
    }
}

fn check_target(target: &Path) -> Result<()> {
    let top_directory = target.iter().nth(1);
    if top_directory.is_none_or(|name| name == "dev" || name == "proc" || name == "sys") {
        return Err(Error::new("a mount cannot be at /, or in /dev, /proc or /sys")
            .fix("give it another target, or set a WORKDIR"));
    }
    Ok(())
}

impl Builder<'_> {
    /// Parses one mount. If it binds files of another stage, that stage is built.
    pub(super) fn parse_mount(&mut self, stage: &Stage, flag: &str) -> Result<Mount> {
        let options = MountOptions::parse(flag)?;
        let run_config = &stage.configuration.config;
        match options.get("type").unwrap_or("bind").to_ascii_lowercase().as_str() {
            "bind" => {
                let target = options.target(run_config)?;
                let source = self.open_source(stage, options.get("from"))?;
                let path = options.get("source").unwrap_or_default().to_owned();
                Ok(Mount::Bind { source, path, target, access: options.access(Access::CopyOnWrite) })
            }
            "cache" => self.parse_cache_mount(&options, options.target(run_config)?),
            "secret" => self.parse_secret_mount(&options, run_config),
            "tmpfs" => Ok(Mount::Tmpfs {
                target: options.target(run_config)?,
                access: options.access(Access::ReadWrite),
            }),
            other => Err(Error::new(format!("a mount of the type {} is not supported", text::escape(other)))),
        }
    }

    fn parse_cache_mount(&self, options: &MountOptions<'_>, target: PathBuf) -> Result<Mount> {
        if options.get("from").is_some() {
            return Err(Error::new("a cache mount with from= is not supported").fix("use type=bind"));
        }
        let owner = Ids { uid: options.id("uid")?, gid: options.id("gid")? };
        let id = match options.get("id") {
            Some(id) => id.to_owned(),
            None => text::path(&target),
        };
        let key = digest(format!("{id} {owner:?}").as_bytes());
        let name = format!("{}-{}", &key[..32], self.library.map.key());
        let access = options.access(Access::ReadWrite);
        let mode = match options.get("mode") {
            Some(mode) => parse_mode(mode, 0, true)?,
            None => 0o755,
        };
        Ok(Mount::Cache { name, target, owner, mode, access })
    }

    fn parse_secret_mount(&self, options: &MountOptions<'_>, run_config: &RunConfig) -> Result<Mount> {
        let mut target = match options.get("target") {
            Some(_) => Some(options.target(run_config)?),
            None => None,
        };
        let target_name = target.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
        let Some(name) = options.get("id").or(options.get("source")).or(target_name) else {
            return Err(Error::new("a secret mount needs an id"));
        };
        let secret_name = name.replace(['-', '.'], "_");
        let secret =
            self.run.config.secrets.iter().find(|secret| secret.name.eq_ignore_ascii_case(&secret_name));
        let is_required = parse_boolean("required", options.get("required").unwrap_or("false"))?;
        if secret.is_none() && is_required {
            return Err(Error::new(text::escape(format!("it needs the secret {name}")))
                .fix(text::escape(format!("add: --secret {}@HOST", secret_name.to_uppercase()))));
        }
        let variable = options.get("env").map(str::to_owned);
        if target.is_none() && variable.is_none() {
            target = Some(run_config.absolute(&format!("/run/secrets/{name}")));
        }
        Ok(Mount::Secret { placeholder: secret.map(|secret| secret.placeholder.clone()), target, variable })
    }
}
