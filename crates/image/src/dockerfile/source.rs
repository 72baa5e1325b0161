//! What a step copies from: the context, an earlier stage, or an image.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::normalize;
use gabion_store::Rooted;

use super::ignore::{self, Ignore};

const DEEPEST: usize = 256;

pub struct Source {
    pub root: Rooted,
    /// For the context, whose files are all root's in an image, this is [`IdMap::Single`].
    pub map: IdMap,
    pub ignore: Ignore,
    /// The files that a sandbox would not see, or would see with this content, by their real paths.
    pub withheld: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// Those of them that a step has come across.
    pub met: RefCell<BTreeSet<PathBuf>>,
}

impl Source {
    pub fn new(root: Rooted, map: IdMap) -> Self {
        Self { root, map, ignore: Ignore::default(), withheld: BTreeMap::new(), met: RefCell::default() }
    }

    fn is_hidden(&self, real: &Path) -> bool {
        real.ancestors().any(|above| self.withheld.get(above) == Some(&None))
    }

    pub(super) fn shows(&self, real: &Path) -> bool {
        if self.ignore.covers(real) {
            let has_exception = |name: &std::ffi::OsString| self.shows(&real.join(name));
            let may_have_one =
                real.iter().count() < DEEPEST && self.ignore.may_spare_below(real) && !self.is_hidden(real);
            return may_have_one && self.root.names(real).is_ok_and(|names| names.iter().any(has_exception));
        }
        self.met.borrow_mut().extend(self.withheld.contains_key(real).then(|| real.to_owned()));
        !self.is_hidden(real)
    }

    /// What a word of `COPY` stands for: each as it is named, and its real path. A pattern may match nothing.
    pub(super) fn select(&self, written: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let (path, is_pattern) =
            (normalize(&Path::new("/").join(written)), written.contains(['*', '?', '[']));
        let mut found = vec![PathBuf::new()];
        for part in path.iter().skip(1) {
            let pattern = part
                .to_str()
                .filter(|part| part.contains(['*', '?', '[']))
                .map(ignore::pattern)
                .transpose()?;
            let mut deeper = Vec::new();
            for above in found {
                match &pattern {
                    Some(_) if part == "**" => self.add_directories(above, &mut deeper),
                    Some(pattern) => {
                        let names = self
                            .root
                            .resolve(&above)
                            .and_then(|real| self.root.names(&real))
                            .cannot_on("read", &above)?;
                        deeper.extend(
                            names
                                .iter()
                                .filter(|name| *name == part || ignore::matches(pattern, name.as_ref()))
                                .map(|name| above.join(name)),
                        );
                    }
                    None => deeper.push(above.join(part)),
                }
            }
            found = deeper;
        }
        let mut chosen = Vec::new();
        for named in found {
            let real = self.root.resolve(&named).cannot_on("follow", &named)?;
            let exists = real.as_os_str().is_empty() || self.root.stat(&real).is_some();
            if exists && self.shows(&named) && self.shows(&real) {
                chosen.push((named, real));
            } else if !is_pattern {
                return Err(self.missing(&named, &real, exists));
            }
        }
        Ok(chosen)
    }

    fn add_directories(&self, real: PathBuf, found: &mut Vec<PathBuf>) {
        let names = self.root.names(&real).ok().filter(|_| real.iter().count() < DEEPEST).unwrap_or_default();
        let inner = names
            .iter()
            .map(|name| real.join(name))
            .filter(|inner| self.root.is_directory(inner) && self.shows(inner));
        inner.for_each(|inner| self.add_directories(inner, found));
        found.push(real);
    }

    fn missing(&self, named: &Path, real: &Path, exists: bool) -> Error {
        let shown = text::path(named);
        match [named, real] {
            _ if !exists => Error::new(format!("{shown} was not found"))
                .fix("name a path in the context, or in the stage of --from"),
            paths if paths.iter().any(|path| self.ignore.covers(path)) => {
                Error::new(format!("{shown} is left out by .dockerignore"))
                    .fix(format!("add the line !{shown} there"))
            }
            _ => Error::new(format!("{shown} is hidden, as it is from any sandbox"))
                .fix(format!("to put it in the image, add: --show {shown}")),
        }
    }
}
