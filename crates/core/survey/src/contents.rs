//! Judges a project's files by their content, and by what git's `HEAD` has of them.
//!
//! Names alone are wrong in both directions. A committed test key is no secret, since `git show` prints it, and a private key
//! called `deploy` is one. Two kinds of file are judged here: those with a secret's name, and the suspects. A **suspect** is a
//! file in which a key or a token was found, either while it was being copied or by [`crate::sweep`]. Verdicts are cached, so
//! a start only has to `stat` those few files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Result, Time, digest, tree};
use gabion_policy::paths::below;
use gabion_policy::secret_contents;
use gabion_policy::secrets;
use gabion_store::{Store, StoredPath};
use serde::{Deserialize, Serialize};

use crate::cache::ProjectCache;
use crate::git_objects::ObjectReader;
use crate::git_scratch::ScratchRepository;
use crate::{git_refs, is_settled};

/// A larger file with a secret's name stays hidden, even if it is committed.
const MAX_COMPARED_SIZE: u64 = 4 << 20;

/// A source file is more than the key that it has in it, so it is redacted and not hidden.
const SOURCE_EXTENSIONS: [&str; 16] =
    ["c", "cpp", "cs", "go", "java", "js", "kt", "md", "mjs", "php", "py", "rb", "rs", "rst", "swift", "ts"];

/// What a sandbox gets of a file that may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It has nothing that `HEAD` lacks, for as long as its content has this digest.
    Committed(String),
    /// The sandbox does not see it.
    Hidden,
    /// It is shown with this content, which lacks the secrets.
    Redacted(Vec<u8>),
    /// A suspect that no longer has a secret in it.
    Harmless,
}

/// A working tree whose git directory the sandbox can read.
struct Checkout {
    root: PathBuf,
    common: PathBuf,
    head: Option<String>,
    /// Git is started when it is first needed. The inner `None` says that it could not be started.
    objects: Option<Option<(ObjectReader, ScratchRepository)>>,
}

/// Everything that a verdict depends on. The order of the fields is the cache's format.
#[derive(PartialEq, Serialize, Deserialize)]
struct VerdictInputs {
    inode: u64,
    changed: Time,
    size: u64,
    /// The commit that the file's working tree has checked out.
    head: Option<String>,
    has_secret_name: bool,
}

/// The cached verdict on each file. A suspect that has not been judged yet has `None`.
type CachedVerdicts = BTreeMap<StoredPath, Option<(VerdictInputs, Verdict)>>;

/// Gives each of a project's doubtful files a [`Verdict`].
pub struct FileJudge<'a> {
    store: &'a Store,
    project: &'a Path,
    checkouts: Vec<Checkout>,
}

fn verdict_cache(store: &Store, project: &Path) -> ProjectCache {
    ProjectCache::new(store, "contents", project)
}

/// Notes these files of the project as suspects, so that they are judged from now on. If the note is lost, the next copy
/// finds them again.
pub fn note_suspects(store: &Store, project: &Path, paths: &[PathBuf]) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let cache = verdict_cache(store, project);
    let mut cached: CachedVerdicts = cache.load();
    cached.extend(paths.iter().map(|path| (StoredPath(path.clone()), None)));
    cache.save(&cached)
}

impl<'a> FileJudge<'a> {
    /// `worktrees` are the tops of the working trees that overlap the project.
    pub fn new(store: &'a Store, project: &'a Path, worktrees: impl Iterator<Item = PathBuf>) -> Self {
        let checkout = |root: PathBuf| {
            let (directory, common) = git_refs::locate(&root);
            Checkout { head: git_refs::resolve_head(&directory, &common), root, common, objects: None }
        };
        Self { store, project, checkouts: worktrees.map(checkout).collect() }
    }

    /// Judges the noted suspects, `more_suspects`, and the `named` files, which have a secret's name. One that is no regular file
    /// gets no verdict.
    pub fn judge(
        &mut self,
        named: &[&Path],
        more_suspects: &[PathBuf],
    ) -> Result<BTreeMap<PathBuf, Verdict>> {
        let cache = verdict_cache(self.store, self.project);
        let before: CachedVerdicts = cache.load();
        let mut after = CachedVerdicts::new();
        let mut verdicts = BTreeMap::new();
        for (path, has_secret_name) in files_to_judge(&before, named, more_suspects) {
            let now = Time::now();
            let Ok(stat) = rustix::fs::lstat(path) else { continue };
            if tree::kind(&stat) != rustix::fs::FileType::RegularFile {
                continue;
            }
            let inputs = VerdictInputs {
                inode: stat.st_ino,
                changed: Time::changed(&stat),
                size: stat.st_size as u64,
                head: self.checkout_of(path).and_then(|checkout| checkout.head.clone()),
                has_secret_name,
            };
            let verdict = match before.get(path) {
                Some(Some((cached_inputs, verdict))) if *cached_inputs == inputs => verdict.clone(),
                _ if has_secret_name => self.judge_named(path),
                _ => self.judge_suspect(path),
            };
            if verdict == Verdict::Harmless {
                continue;
            }
            if is_settled(inputs.changed, now) {
                after.insert(StoredPath(path.to_owned()), Some((inputs, verdict.clone())));
            } else if !has_secret_name {
                after.insert(StoredPath(path.to_owned()), None);
            }
            verdicts.insert(path.to_owned(), verdict);
        }
        if after != before {
            cache.save(&after)?;
        }
        Ok(verdicts)
    }

    /// A file with a secret's name is shown only if `HEAD` has the same content, and that has no token in it.
    fn judge_named(&mut self, path: &Path) -> Verdict {
        let Some(content) = read_file(path, MAX_COMPARED_SIZE) else { return Verdict::Hidden };
        // The index and filters are not asked: git calls git-crypt's plain text and an `assume-unchanged` file clean.
        let Some(committed) = self.committed(path) else { return Verdict::Hidden };
        if without_carriage_returns(&committed) != without_carriage_returns(&content) {
            return Verdict::Hidden;
        }
        let found = secret_contents::find(path, &content);
        if found.iter().any(|secret| secret.kind == secret_contents::Kind::Token) {
            return Verdict::Hidden;
        }
        Verdict::Committed(digest(&content))
    }

    /// A suspect with secrets that `HEAD` lacks is redacted if the sandbox needs the rest of it, and is otherwise hidden.
    fn judge_suspect(&mut self, path: &Path) -> Verdict {
        let Some(content) = read_file(path, secret_contents::MAX_SIZE) else { return Verdict::Harmless };
        let found = secret_contents::find(path, &content);
        if found.is_empty() {
            return Verdict::Harmless;
        }
        let committed = self.committed(path);
        // Other settings may have more secrets in them than the one that was recognised, and a build needs its source code.
        let is_key_file = found.iter().any(|secret| secret.kind == secret_contents::Kind::Key)
            && !has_extension(path, &SOURCE_EXTENSIONS);
        let is_settings = secret_contents::holds_settings(path, &content) && !is_documentation(path);
        let is_code = !content.contains(&0) && !is_settings && !is_key_file;
        let is_needed = match &committed {
            // An encrypted blob says nothing of which parts of the plain text are harmless.
            Some(committed) => !committed.contains(&0),
            None => is_code || secrets::is_required_tool_settings(path.file_name().unwrap_or_default()),
        };
        let secrets = new_secrets(path, &content, || committed);
        if secrets.is_empty() {
            Verdict::Committed(digest(&content))
        } else if is_needed {
            Verdict::Redacted(secret_contents::redact(&content, &secrets))
        } else {
            Verdict::Hidden
        }
    }

    /// Returns what `HEAD` has at `path`. Where git cannot say, nothing counts as committed.
    pub fn committed(&mut self, path: &Path) -> Option<Vec<u8>> {
        let store = self.store;
        let project = self.project;
        let Checkout { root, common, head, objects } = self.checkout_of(path)?;
        let head = head.as_ref()?;
        let relative = below(path, root)?;
        let start_git = || {
            let scratch = ScratchRepository::for_objects_of(store, project, common).ok()?;
            Some((scratch.objects().ok()?, scratch))
        };
        let (reader, _) = objects.get_or_insert_with(start_git).as_mut()?;
        reader.read_file(head, relative).ok()?
    }

    /// Returns the innermost working tree that holds `path`.
    fn checkout_of(&mut self, path: &Path) -> Option<&mut Checkout> {
        let holders = self.checkouts.iter_mut().filter(|checkout| below(path, &checkout.root).is_some());
        holders.max_by_key(|checkout| checkout.root.as_os_str().len())
    }
}

/// Returns each file that needs a verdict, with whether it has a secret's name.
fn files_to_judge<'p>(
    cached: &'p CachedVerdicts,
    named: &[&'p Path],
    more_suspects: &'p [PathBuf],
) -> BTreeMap<&'p Path, bool> {
    let mut files = BTreeMap::new();
    for (path, entry) in cached {
        let is_suspect = entry.as_ref().is_none_or(|(inputs, _)| !inputs.has_secret_name);
        if is_suspect {
            files.insert(path.0.as_path(), false);
        }
    }
    files.extend(more_suspects.iter().map(|path| (path.as_path(), false)));
    files.extend(named.iter().map(|path| (*path, true)));
    files
}

/// Reads a file of at most `limit` bytes, without following any link.
fn read_file(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let directory = tree::open_absolute(path.parent()?).ok()?;
    tree::read(directory, path.file_name()?, limit).ok()
}

/// Returns the secrets in `content` that the `committed` version of the same file lacks.
pub fn new_secrets(
    path: &Path,
    content: &[u8],
    committed: impl FnOnce() -> Option<Vec<u8>>,
) -> Vec<secret_contents::SecretMatch> {
    let mut secrets = secret_contents::find(path, content);
    if !secrets.is_empty()
        && let Some(committed) = committed()
    {
        let committed = without_carriage_returns(&committed);
        secrets.retain(|found| {
            memchr::memmem::find(&committed, &without_carriage_returns(&content[found.range.clone()]))
                .is_none()
        });
    }
    secrets
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension()
        .is_some_and(|extension| extensions.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

fn is_documentation(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("readme"))
}

fn without_carriage_returns(content: &[u8]) -> Vec<u8> {
    content.iter().copied().filter(|byte| *byte != b'\r').collect()
}

/// Whether the file at `path` was installed as a part of a package, so that everybody has the same.
pub fn is_in_dependency(path: &Path, project: &Path) -> bool {
    let Some(relative) = below(path, project) else { return false };
    // Two levels are skipped, since the file and its package's directory both lie below a directory such as `node_modules`.
    relative.ancestors().skip(2).any(|directory| {
        let package = below(relative, directory).and_then(|rest| rest.iter().next()).unwrap_or_default();
        // Tools keep their caches in `node_modules`, under names that start with a dot.
        let is_package = package == ".pnpm" || !package.as_encoded_bytes().starts_with(b".");
        let has = |marker: &Path| project.join(directory).join(marker).exists();
        match directory.file_name().and_then(|name| name.to_str()) {
            Some("node_modules" | "bower_components" | "site-packages" | "dist-packages") => is_package,
            Some("vendor") => {
                package == "bundle"
                    || ["modules.txt", "autoload.php"].iter().any(|marker| has(Path::new(marker)))
                    || has(&Path::new(package).join(".cargo-checksum.json"))
            }
            _ => false,
        }
    })
}
