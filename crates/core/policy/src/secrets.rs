//! Decides by name which files hold secrets. `docs/concepts/files.md` lists these rules for users.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

/// Raise this whenever the rules below or those in `data/` change, so that verdicts that were cached under
/// other rules are not reused.
pub const RULES_VERSION: u32 = 5;

/// How a file that may hold secrets is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Secrecy {
    /// The file is hidden whole.
    Secret,
    /// The file is hidden, unless it is PEM with nothing private in it.
    Pem,
    /// The file has settings that a tool needs, so it is shown with its credentials taken out.
    Settings,
}

const SECRET_FILES: &[&str] = &[
    ".bash_history",
    ".claude.json",
    ".credentials.json",
    ".dev.vars",
    ".dockercfg",
    ".envrc",
    ".git-credentials",
    ".htpasswd",
    ".my.cnf",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".secrets",
    ".token",
    ".vault-token",
    ".vault_pass",
    ".zsh_history",
    "_netrc",
    "application_default_credentials.json",
    "credentials",
    "credentials.json",
    "credentials.toml",
    "kaggle.json",
    "kubeconfig",
    "secrets.json",
    "secrets.toml",
    "secrets.yaml",
    "secrets.yml",
];
const SECRET_SUFFIXES: &[&str] = &[
    ".env",
    ".jks",
    ".kdbx",
    ".keystore",
    ".p12",
    ".p8",
    ".pfx",
    ".ppk",
    ".publishsettings",
    ".tfstate",
    ".tfstate.backup",
    ".tfvars",
    ".tfvars.json",
    ".token",
    "_accesskeys.csv",
    "_credentials.csv",
];
const SSH_KEY_PREFIXES: &[&str] = &["id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
const SECRET_DIRECTORIES: &[&str] =
    &[".aws", ".azure", ".gnupg", ".kube", ".mozilla", ".password-store", ".secrets", ".ssh"];
/// Names that are secret only in a certain directory, as pairs of the directory's name and the entry's.
const SECRET_ENTRIES: &[(&str, &str)] = &[
    (".codex", "auth.json"),
    (".config", "chromium"),
    (".config", "gcloud"),
    (".config", "gh"),
    (".config", "github-copilot"),
    (".config", "google-chrome"),
    (".docker", "config.json"),
    (".gemini", "oauth_creds.json"),
    (".m2", "settings-security.xml"),
    ("composer", "auth.json"),
    ("huggingface", "token"),
    ("playwright", ".auth"),
    ("share", "keyrings"),
];
const EXAMPLE_WORDS: &[&str] = &["defaults", "dist", "example", "sample", "schema", "template"];
const SETTINGS_FILES: &[&str] = &[
    ".bunfig.toml",
    ".condarc",
    ".gitconfig",
    ".npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    "bunfig.toml",
    "npmrc",
    "pip.conf",
    "uv.toml",
];
const SETTINGS_ENTRIES: &[(&str, &str)] = &[
    (".bundle", "config"),
    (".cargo", "config"),
    (".cargo", "config.toml"),
    (".gradle", "gradle.properties"),
    (".m2", "settings.xml"),
    ("plugins", "known_marketplaces.json"),
];

/// Files that a tool cannot do without. If tokens are found in one, it is shown without them, and not hidden.
const REQUIRED_TOOL_SETTINGS: &[&str] = &[
    ".mcp.json",
    "devcontainer.json",
    "docker-compose.override.yml",
    "gradle.properties",
    "launch.json",
    "local_settings.py",
    "mcp.json",
    "nuget.config",
    "opencode.json",
    "package.json",
    "settings.json",
    "settings.local.json",
    "tasks.json",
    "wp-config.php",
];
/// The suffixes that editors, merge tools and people give to a copy of a file.
const COPY_SUFFIXES: &[&str] = &[
    "~",
    ".backup",
    ".bak",
    ".old",
    ".orig",
    ".rej",
    ".save",
    ".swn",
    ".swo",
    ".swp",
    ".tmp",
    ".un",
    "___jb_old___",
    "___jb_tmp___",
];

/// Whether a tool cannot do without the file of this name, which is therefore redacted and not hidden.
pub fn is_required_tool_settings(name: &OsStr) -> bool {
    REQUIRED_TOOL_SETTINGS.iter().any(|listed| name.eq_ignore_ascii_case(listed))
}

/// Whether a name says that its file has only made-up values.
pub(crate) fn is_example(name: &[u8]) -> bool {
    let is_example_word =
        |word: &[u8]| EXAMPLE_WORDS.iter().any(|example| word.eq_ignore_ascii_case(example.as_bytes()));
    name.split(|byte| b".-_".contains(byte)).any(is_example_word)
}

/// Judges an entry of the directory called `parent`. Case is ignored, as some filesystems ignore it.
pub fn classify(parent: &[u8], name: &[u8], is_directory: bool) -> Option<Secrecy> {
    let name = name.to_ascii_lowercase();
    let secrecy = classify_exactly(parent, &name, is_directory);
    if secrecy.is_some() || is_directory {
        return secrecy;
    }
    let original = original_of_copy(&name)?;
    // Vim puts a dot before the name, unless it has one.
    let candidates = [Some(original.as_slice()), original.strip_prefix(b".")];
    match candidates.into_iter().flatten().find_map(|name| classify_exactly(parent, name, false))? {
        // No tool needs the copy, and it may not be text.
        Secrecy::Settings => Some(Secrecy::Secret),
        secrecy => Some(secrecy),
    }
}

/// Returns the name of the file of which this one is a swap file, a backup or a duplicate.
pub fn original_of_copy(name: &[u8]) -> Option<Vec<u8>> {
    // Emacs saves an edited file under its name between two `#`.
    let mut original = name.strip_prefix(b"#").and_then(|rest| rest.strip_suffix(b"#")).unwrap_or(name);
    while let Some(shorter) = COPY_SUFFIXES.iter().find_map(|suffix| original.strip_suffix(suffix.as_bytes()))
    {
        original = shorter;
    }
    let mut original = original.to_vec();
    // File managers and browsers make `key copy 2.p12`, `key - Copy.p12` and `key (1).p12`.
    if let Some(start) = original.iter().position(|byte| *byte == b' ')
        && [&b" copy"[..], b" - copy", b" ("].iter().any(|mark| original[start..].starts_with(mark))
    {
        let length =
            original[start..].iter().position(|byte| *byte == b'.').unwrap_or(original.len() - start);
        original.drain(start..start + length);
    }
    if original == name { None } else { Some(original) }
}

/// Judges a name, which must be in lower case, without asking whether it is a copy's.
fn classify_exactly(parent: &[u8], name: &[u8], is_directory: bool) -> Option<Secrecy> {
    let is_named = |listed: &&str| name == listed.as_bytes();
    let is_entry = |(directory, entry): &(&str, &str)| parent == directory.as_bytes() && is_named(entry);
    let has_prefix = |prefix: &&str| name.starts_with(prefix.as_bytes());
    let has_suffix = |suffix: &&str| name.ends_with(suffix.as_bytes());
    if SECRET_ENTRIES.iter().any(is_entry) || SECRET_DIRECTORIES.iter().any(is_named) {
        return Some(Secrecy::Secret);
    }
    // A directory called `.env` is a Python environment, and `.env.d.ts` has only types.
    if is_directory || has_suffix(&".d.ts") {
        return None;
    }
    if SETTINGS_FILES.iter().any(is_named) || SETTINGS_ENTRIES.iter().any(is_entry) {
        return Some(Secrecy::Settings);
    }
    let is_env_file = [".env.", ".env-", ".env_", ".env~"].iter().any(has_prefix);
    let is_ssh_key = SSH_KEY_PREFIXES.iter().any(has_prefix)
        && ![".pub", ".c", ".go", ".js", ".md", ".py", ".rs", ".sh", ".ts"].iter().any(has_suffix);
    let is_cloud_key = ["client_secret", "service-account", "service_account"].iter().any(has_prefix)
        && has_suffix(&".json");
    let is_listed = SECRET_FILES.iter().any(is_named) || SECRET_SUFFIXES.iter().any(has_suffix);
    let secrecy = if is_listed || is_env_file || is_ssh_key || is_cloud_key {
        Secrecy::Secret
    } else if has_suffix(&".pem") || has_suffix(&".key") {
        Secrecy::Pem
    } else {
        return None;
    };
    if is_example(name) { None } else { Some(secrecy) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_their_lookalikes() {
        let judge = |name: &str| classify(b"src", name.as_bytes(), false);
        for name in [".env", ".ENV", ".env.local", "prod.env", "id_ed25519", "id_rsa_work", ".netrc"] {
            assert_eq!(judge(name), Some(Secrecy::Secret), "{name}");
        }
        for name in
            [".env.example", "sample.env", ".env.local.template", "id_rsa.pub", "key.rs", "env", "token"]
        {
            assert_eq!(judge(name), None, "{name}");
        }
        let copies = [
            ".env.swp",
            "#.env#",
            ".env copy",
            ".prod.env.swp",
            ".netrc~",
            ".npmrc.bak",
            "store (1).p12",
            ".id_rsa.un~",
        ];
        for name in copies {
            assert_eq!(judge(name), Some(Secrecy::Secret), "{name}");
        }
        assert_eq!(
            (judge("master.key"), judge("main copy.rs"), judge(".main.rs.swp")),
            (Some(Secrecy::Pem), None, None)
        );
        assert_eq!(classify(b"src", b".env", true), None);
        assert_eq!(classify(b"src", b"credentials", true), None);
        assert_eq!(classify(b".cargo", b"config.toml", false), Some(Secrecy::Settings));
    }
}
