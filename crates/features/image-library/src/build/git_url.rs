//! Parses the address of a git repository in an `ADD`, in the forms that BuildKit takes.

use gabion_base::{Error, Result, text};
use gabion_image::dockerfile::parse_boolean;
use gabion_net::client::Url;

/// What an `ADD` wants of a repository.
pub(super) struct GitSource {
    /// The repository's URL, with no query and no fragment.
    pub remote: String,
    /// A branch, a tag, another ref or a commit's id. If it is empty, the repository's default branch is taken.
    pub reference: String,
    /// The directory to copy. It is empty for the whole tree.
    pub subdirectory: String,
    /// What the commit's id has to start with.
    pub checksum: String,
    pub keeps_git_directory: bool,
    pub has_submodules: bool,
}

/// Whether a source of `ADD` names a repository. A web address does only if its path ends with `.git`.
pub(super) fn is_git_repository(word: &str) -> bool {
    let address = word.split(['#', '?']).next().unwrap_or_default();
    let is_web = word.starts_with("http://") || word.starts_with("https://");
    is_ssh(word) || word.starts_with("git://") || (is_web && address.ends_with(".git"))
}

fn is_ssh(word: &str) -> bool {
    word.starts_with("git@") || word.starts_with("ssh://")
}

impl GitSource {
    /// Parses `URL[?OPTION=VALUE&...][#REFERENCE[:SUBDIRECTORY]]`. The other arguments come from the instruction's flags.
    pub fn parse(word: &str, checksum: Option<&str>, keeps_git_directory: bool) -> Result<Self> {
        if is_ssh(word) {
            return Err(Error::new("ADD over SSH is not supported, since a build has none of your keys")
                .fix("use the repository's https address, with --secret NAME@HOST if it is private"));
        }
        let (address, fragment) = word.split_once('#').unwrap_or((word, ""));
        let (remote, query) = address.split_once('?').unwrap_or((address, ""));
        let (reference, subdirectory) = fragment.split_once(':').unwrap_or((fragment, ""));
        // This refuses a login, which git would write into the repository's settings.
        match remote.strip_prefix("git://") {
            Some(rest) => Url::parse(&format!("http://{rest}"))?,
            None => Url::parse(remote)?,
        };
        let mut source = Self {
            remote: remote.to_owned(),
            reference: reference.to_owned(),
            subdirectory: subdirectory.to_owned(),
            checksum: checksum.unwrap_or_default().to_owned(),
            keeps_git_directory,
            has_submodules: true,
        };
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            source.apply_option(&name, &value)?;
        }
        source.checksum.make_ascii_lowercase();
        source.check()?;
        Ok(source)
    }

    fn apply_option(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "ref" => self.reference = value.to_owned(),
            "branch" => self.reference = format!("refs/heads/{}", value.trim_start_matches("refs/heads/")),
            "tag" => self.reference = format!("refs/tags/{}", value.trim_start_matches("refs/tags/")),
            "subdir" => self.subdirectory = value.to_owned(),
            "checksum" | "commit" => {
                self.checksum = value.to_owned();
                if self.reference.is_empty() {
                    self.reference = value.to_owned();
                }
            }
            "keep-git-dir" => self.keeps_git_directory = value.is_empty() || parse_boolean(name, value)?,
            "submodules" => self.has_submodules = value.is_empty() || parse_boolean(name, value)?,
            _ => {
                return Err(Error::new(format!("a repository's URL has no option {}", text::escape(name)))
                    .fix("use ref, branch, tag, subdir, checksum, keep-git-dir or submodules"));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        // Git would take the first for an option, and the others for a refspec.
        if self.reference.starts_with(['-', '+']) || self.reference.contains([':', '*']) {
            return Err(Error::new(format!(
                "`{}` is not a branch, a tag or a commit",
                text::escape(&self.reference)
            )));
        }
        if !self.checksum.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::new(
                "a repository's checksum has to be the id of a commit, or the start of one",
            ));
        }
        Ok(())
    }
}
