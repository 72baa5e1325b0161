//! The logins that Gabion holds for agents. They are renewed here, under a lock, as a refresh token works only once.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use gabion_base::{Context, Error, Result, Time};
use gabion_net::Roots;
use gabion_net::client::{Payload, Reach, Url, request};
use gabion_policy::agent::{Login, Profile, Refresh};
use gabion_store::Store;
use percent_encoding::utf8_percent_encode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use super::sign_in::sign_in;

/// A token is renewed this long before it expires.
const LARGEST_REPLY: u64 = 1 << 20;
const MARGIN: Duration = Duration::from_secs(300);
/// And not more often than this, whatever a sandbox provokes.
const LEAST_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tokens {
    pub access: String,
    pub(super) refresh: Option<String>,
    pub(super) expires: Option<Time>,
    pub(super) renewed: Option<Time>,
    pub(super) client_secret: Option<String>,
    pub(super) facts: BTreeMap<String, String>,
}

pub(crate) struct StoredLogin {
    store: Store,
    agent: String,
    pub(super) profile: Login,
    /// The supervisor's.
    pub roots: OnceLock<Arc<Roots>>,
    /// Held during a renewal, with the last one that failed.
    failure: Mutex<Option<(Time, Error)>>,
}

pub(super) fn path(store: &Store, agent: &str) -> PathBuf {
    store.logins().join(format!("{agent}.json"))
}

pub fn exists(store: &Store, agent: &str) -> bool {
    path(store, agent).exists()
}

/// False if there was none.
pub fn forget(store: &Store, agent: &str) -> Result<bool> {
    let _lock = store.lock_logins()?;
    let existed = exists(store, agent);
    existed
        .then(|| std::fs::remove_file(path(store, agent)))
        .transpose()
        .cannot_on("remove", path(store, agent))?;
    Ok(existed)
}

/// The claims of a JSON Web Token.
pub(super) fn claims(token: &str) -> Option<Value> {
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?).ok()
}

impl Tokens {
    /// The caller holds the lock.
    pub(super) fn save(&self, store: &Store, agent: &str) -> Result<()> {
        let (path, content) = (path(store, agent), serde_json::to_vec(self).cannot("write a login")?);
        gabion_store::write_durably(&path, &content).cannot_on("write", &path)
    }

    fn expires_within(&self, span: Duration) -> bool {
        let own = || Some(Time::default().plus(Duration::from_secs(claims(&self.access)?["exp"].as_u64()?)));
        self.expires.or_else(own).is_some_and(|expires| expires <= Time::now().plus(span))
    }

    fn are_due(&self, rejected: Option<&str>) -> bool {
        let has_rested = self.renewed.is_none_or(|renewed| Time::now().since(renewed) >= LEAST_INTERVAL);
        self.refresh.is_some()
            && has_rested
            && (self.expires_within(MARGIN) || rejected == Some(&self.access))
    }
}

impl StoredLogin {
    pub fn find(store: &Store, profile: &Profile) -> Option<Self> {
        let login = profile.login.clone().filter(|_| exists(store, &profile.name))?;
        Some(Self {
            store: store.clone(),
            agent: profile.name.clone(),
            profile: login,
            roots: OnceLock::new(),
            failure: Mutex::default(),
        })
    }

    pub fn secret_name(&self) -> String {
        format!("login:{}", self.agent)
    }

    fn advise(&self, error: Error) -> Error {
        error.fix(format!("log in again: gabion login {}", self.agent))
    }

    pub fn tokens(&self) -> Result<Tokens> {
        let tokens = std::fs::read(path(&self.store, &self.agent))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        tokens.ok_or_else(|| {
            self.advise(Error::new(format!("the login of {} is gone, or damaged", self.agent)))
        })
    }

    /// Ending in the middle of a renewal would lose the login.
    pub fn finish(&self) {
        std::mem::forget(self.failure.lock());
    }

    fn renew(&self, refresh: &Refresh, tokens: &Tokens) -> Result<Tokens> {
        let mut fields = BTreeMap::from([("grant_type", "refresh_token"), ("client_id", &refresh.client_id)]);
        fields.extend(tokens.refresh.as_deref().map(|token| ("refresh_token", token)));
        fields.extend(tokens.client_secret.as_deref().map(|secret| ("client_secret", secret)));
        let (kind, body) = if refresh.json {
            ("application/json", serde_json::to_string(&fields).cannot("write a request")?)
        } else {
            let pairs = fields
                .iter()
                .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, gabion_net::ESCAPED)));
            ("application/x-www-form-urlencoded", pairs.collect::<Vec<_>>().join("&"))
        };
        let url = Some(Url::parse(&refresh.url)?).filter(|url| url.is_encrypted);
        let url = url.ok_or_else(|| Error::new(format!("{} is not an https URL", refresh.url)))?;
        let headers = [("accept", "application/json".to_owned()), ("content-type", kind.to_owned())];
        let roots = self.roots.get_or_init(Arc::default);
        let mut reply = request(roots, Reach::Anywhere, "POST", &url, &headers, Payload::Bytes(body.into()))?;
        let (status, reply) = (reply.status, reply.whole(LARGEST_REPLY).unwrap_or_default());
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let token = |name: &str| reply[name].as_str().filter(|token| !token.is_empty()).map(str::to_owned);
        let refused =
            || self.advise(Error::new(format!("{} answered {status}, and gave no token", refresh.url)));
        let renewed = Tokens {
            access: token("access_token").filter(|_| status == 200).ok_or_else(refused)?,
            refresh: token("refresh_token").or(tokens.refresh.clone()),
            expires: reply["expires_in"]
                .as_u64()
                .map(|seconds| Time::now().plus(Duration::from_secs(seconds))),
            renewed: Some(Time::now()),
            ..tokens.clone()
        };
        renewed.save(&self.store, &self.agent).map(|()| renewed)
    }
}

impl gabion_net::Login for StoredLogin {
    /// It reads the file each time, so a logout or another sandbox's renewal counts at once.
    fn token(&self, rejected: Option<&str>) -> Result<String> {
        let tokens = self.tokens()?;
        let Some(refresh) = self.profile.refresh.as_ref().filter(|_| tokens.are_due(rejected)) else {
            return Ok(tokens.access);
        };
        let mut failure = self.failure.lock().cannot("renew a login")?;
        let _lock = self.store.lock_logins()?;
        let tokens = self.tokens()?;
        let renewed = match failure.clone().filter(|(time, _)| Time::now().since(*time) < LEAST_INTERVAL / 6)
        {
            _ if !tokens.are_due(rejected) => return Ok(tokens.access),
            Some((_, error)) => Err(error),
            None => self
                .renew(refresh, &tokens)
                .inspect_err(|error| *failure = Some((Time::now(), error.clone()))),
        };
        match renewed {
            Ok(renewed) => Ok(renewed.access),
            Err(_) if !tokens.expires_within(Duration::ZERO) && rejected != Some(&tokens.access) => {
                Ok(tokens.access)
            }
            Err(error) => Err(error.at(format!("cannot renew the login of {}", self.agent))),
        }
    }
}
