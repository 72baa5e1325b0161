//! A login that its vendor lets only the agent itself hold and renew.
//!
//! Its file lies in a directory of the state directory, which is mounted in that agent's sandboxes. So it is in no
//! layer or snapshot, and two sandboxes see each other's renewals. Sandboxes write there, so its content is untrusted.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, Time, digest, tree};
use gabion_policy::agent::{Login, Profile};
use gabion_store::Store;
use rustix::fs::{FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings;
use crate::stored_login::{self, Tokens, claims, text_at};

const LOGIN_DIRECTORY: &str = "place";
const FINGERPRINT_FILE: &str = "seen.json";
const MAX_FILE_SIZE: u64 = 1 << 20;
/// No agent renews a token that has longer than this to live.
const EARLIEST_RENEWAL: Duration = Duration::from_secs(3600);

/// One agent's login of this kind, which need not exist yet.
#[derive(Clone)]
pub struct InsideLogin {
    store: Store,
    agent: String,
    pub(crate) profile: Login,
    /// The directory that has the login's file.
    pub(crate) directory: PathBuf,
}

/// What the login was like when Gabion last looked. It has digests, and no token.
#[derive(PartialEq, Serialize, Deserialize)]
struct LoginFingerprint {
    account: String,
    access_token: String,
    refresh_token: String,
    expires: Option<Time>,
}

/// The directory in which the agent signs in. It is removed when this is dropped.
pub struct SigningIn {
    pub login: InsideLogin,
    _lock: std::os::fd::OwnedFd,
}

impl InsideLogin {
    /// `None` if the profile has no login of this kind. The user need not have logged in.
    pub fn of(store: &Store, profile: &Profile) -> Option<Self> {
        let login = profile.login.clone().filter(Login::is_kept_inside)?;
        let directory = store.inside_login(&profile.name).join(LOGIN_DIRECTORY);
        Some(Self { store: store.clone(), agent: profile.name.clone(), profile: login, directory })
    }

    pub fn is_agreed_to(&self) -> bool {
        self.store.inside_login(&self.agent).is_dir()
    }

    pub fn exists(&self) -> bool {
        self.read().is_some()
    }

    /// Whether Gabion has tokens from when it held them itself, which no sandbox gets until the user has agreed.
    pub fn waits_to_be_carried_over(&self) -> bool {
        stored_login::path(&self.store, &self.agent).exists()
    }

    pub fn agree(&self) -> Result<()> {
        let _lock = self.store.lock_logins()?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.directory)
            .cannot_on("make", &self.directory)
    }

    /// Hands those tokens to the agent, in the form of its own file.
    pub fn carry_over(&self) -> Result<()> {
        let Tokens { access, refresh, expires, facts } = Tokens::load(&self.store, &self.agent)?;
        let mut table = settings::Table::new();
        settings::set(&mut table, &self.profile.carried_over, &settings::Facts::new());
        let mut file = Value::from(table);
        set_at(&mut file, &self.profile.access_token, access.into());
        if let Some(pointer) = &self.profile.refresh_token
            && let Some(token) = refresh
        {
            set_at(&mut file, pointer, token.into());
        }
        if let Some(pointer) = &self.profile.expires
            && let Some(time) = expires
        {
            set_at(&mut file, pointer, (time.since(Time::default()).as_millis() as u64).into());
        }
        for (name, fact) in facts {
            if let Some(pointer) = self.profile.facts.get(&name) {
                set_at(&mut file, pointer, fact.into());
            }
        }
        self.install(file.to_string().as_bytes())
    }

    /// Gives the agent an empty directory, so that a login that does not finish leaves the last one as it was.
    pub fn begin_signing_in(&self) -> Result<SigningIn> {
        let (directory, lock) = self.store.login_home()?;
        let signing_in = SigningIn { login: Self { directory, ..self.clone() }, _lock: lock };
        // A file that is mounted by itself has to exist.
        if self.profile.directory_variable.is_none() && !self.profile.linked {
            signing_in.login.write(b"{}").cannot_on("write to", &signing_in.login.directory)?;
        }
        Ok(signing_in)
    }

    /// Takes the login that the agent has made. False if it has made none.
    pub fn finish_signing_in(&self, signing_in: &SigningIn) -> Result<bool> {
        let Some((content, _)) = signing_in.login.read() else { return Ok(false) };
        self.install(&content)?;
        Ok(true)
    }

    fn install(&self, content: &[u8]) -> Result<()> {
        let _lock = self.store.lock_logins()?;
        self.write(content).cannot_on("write to", &self.directory)?;
        self.remember()?;
        let held = stored_login::path(&self.store, &self.agent);
        if held.exists() {
            std::fs::remove_file(&held).cannot_on("remove", &held)?;
        }
        Ok(())
    }

    pub(crate) fn file_name(&self) -> &OsStr {
        Path::new(&self.profile.file).file_name().unwrap_or_default()
    }

    /// Writes in place, because running sandboxes have that very file mounted.
    fn write(&self, content: &[u8]) -> io::Result<()> {
        let directory = tree::open_root(&self.directory)?;
        let name = self.file_name();
        if tree::stat_entry(&directory, name).is_ok_and(|stat| tree::kind(&stat) != FileType::RegularFile) {
            tree::remove(&directory, name)?;
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let mut file = File::from(rustix::fs::openat(
            &directory,
            name,
            flags | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        )?);
        file.write_all(content)?;
        file.sync_all()
    }

    /// The file, as bytes and parsed, if it has a token.
    fn read(&self) -> Option<(Vec<u8>, Value)> {
        let content =
            tree::read(tree::open_root(&self.directory).ok()?, self.file_name(), MAX_FILE_SIZE).ok()?;
        let file = Value::from(settings::parse(Path::new(&self.profile.file), &content).ok()?);
        text_at(&file, &self.profile.access_token)?;
        Some((content, file))
    }

    fn fingerprint(&self) -> Option<LoginFingerprint> {
        let (_, file) = self.read()?;
        let tokens = Tokens::in_file(&file, &self.profile)?;
        let mut account = Vec::new();
        for pointer in &self.profile.account {
            let text = text_at(&file, pointer);
            let subject = text.as_deref().and_then(claims).map(|claims| claims["sub"].to_string());
            account.push(subject.or(text));
        }
        Some(LoginFingerprint {
            account: digest(Value::from(account).to_string().as_bytes()),
            access_token: digest(tokens.access.as_bytes()),
            refresh_token: digest(tokens.refresh.unwrap_or_default().as_bytes()),
            expires: tokens.expires,
        })
    }

    fn fingerprint_path(&self) -> PathBuf {
        self.store.inside_login(&self.agent).join(FINGERPRINT_FILE)
    }

    /// Takes the login as it is now for the one that later ones are compared with.
    pub(crate) fn remember(&self) -> Result<()> {
        let Some(fingerprint) = self.fingerprint() else { return Ok(()) };
        let path = self.fingerprint_path();
        let content = serde_json::to_vec(&fingerprint).cannot("describe a login")?;
        if std::fs::read(&path).is_ok_and(|known| known == content) {
            return Ok(());
        }
        gabion_store::write_durably(&path, &content).cannot_on("write", &path)
    }

    /// A sandbox can put somebody else's account in the login's place, who would then get to read the user's conversations.
    pub(crate) fn change_of_account(&self) -> Option<Error> {
        let before: LoginFingerprint =
            serde_json::from_slice(&std::fs::read(self.fingerprint_path()).ok()?).ok()?;
        let now = self.fingerprint()?;
        let was_not_due = before.expires.is_some_and(|expires| expires > Time::now().plus(EARLIEST_RENEWAL));
        let has_new_refresh_token = now.refresh_token != before.refresh_token;
        let has_new_token = has_new_refresh_token || now.access_token != before.access_token;
        let (what, when) = if now.account != before.account {
            ("is now of another account", "unless you logged in again inside a sandbox")
        } else if has_new_refresh_token && was_not_due {
            (
                "was replaced long before it was due for renewal, and may be of another account",
                "unless you logged in again inside a sandbox",
            )
        } else if has_new_token && self.profile.account.is_empty() {
            (
                "has new tokens, as after a renewal; they do not say whose account they are of",
                "if the agent shows another account than yours in a new sandbox",
            )
        } else {
            return None;
        };
        let agent = &self.agent;
        Some(
            Error::new(format!("the login of {agent} {what}"))
                .fix(format!("{when}, run: gabion login {agent}")),
        )
    }
}

impl Drop for SigningIn {
    fn drop(&mut self) {
        // The next login removes what this could not.
        if let Ok(discarded) = self.login.store.discard(&self.login.directory) {
            let _ = discarded.delete();
        }
    }
}

/// Empties the directory, and keeps the user's agreement. False if it was empty. The caller holds the lock.
pub(crate) fn forget(store: &Store, agent: &str) -> Result<bool> {
    let path = store.inside_login(agent).join(LOGIN_DIRECTORY);
    let Ok(directory) = tree::open_root(&path) else { return Ok(false) };
    let entries = tree::entries(&directory).cannot_on("read", &path)?;
    for (name, _) in &entries {
        // A running sandbox that has the file mounted would keep its content.
        let _ = tree::open(&directory, name, OFlags::WRONLY | OFlags::TRUNC | OFlags::NONBLOCK);
        tree::remove(&directory, name).cannot_on("empty", &path)?;
    }
    Ok(!entries.is_empty())
}

/// Makes the tables on the way that are missing.
fn set_at(mut file: &mut Value, pointer: &str, value: Value) {
    for key in pointer.split('/').skip(1) {
        if !file.is_object() {
            *file = settings::Table::new().into();
        }
        file = &mut file[key];
    }
    *file = value;
}
