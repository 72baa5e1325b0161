//! The logins that Gabion holds for agents, of which a sandbox has only a placeholder.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use gabion_base::{Context, Error, Result, Time};
use gabion_policy::agent::{Login, Profile};
use gabion_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tokens {
    pub access: String,
    pub(crate) refresh: Option<String>,
    pub(crate) expires: Option<Time>,
    pub(crate) facts: BTreeMap<String, String>,
}

/// A login whose tokens Gabion holds, in `logins/AGENT.json`.
pub(crate) struct StoredLogin {
    store: Store,
    agent: String,
}

pub(crate) fn path(store: &Store, agent: &str) -> PathBuf {
    store.logins().join(format!("{agent}.json"))
}

pub(crate) fn secret_name(agent: &str) -> String {
    format!("login:{agent}")
}

/// The claims of a JSON Web Token.
pub(crate) fn claims(token: &str) -> Option<Value> {
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?).ok()
}

/// Follows a JSON pointer, in which one `*` stands for a table's first value.
fn value_at<'a>(file: &'a Value, pointer: &str) -> Option<&'a Value> {
    match pointer.split_once("/*") {
        Some((table, rest)) => file.pointer(table)?.as_object()?.values().next()?.pointer(rest),
        None => file.pointer(pointer),
    }
}

pub(crate) fn text_at(file: &Value, pointer: &str) -> Option<String> {
    value_at(file, pointer)?.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

impl Tokens {
    /// From the file that the agent's own login leaves. `None` if that has no access token.
    pub(crate) fn in_file(file: &Value, login: &Login) -> Option<Self> {
        let mut facts = BTreeMap::new();
        for (name, pointer) in &login.facts {
            let Some(fact) = text_at(file, pointer) else { continue };
            // Without its signature, a token still says who the user is, and proves nothing.
            let harmless = match fact.rsplit_once('.') {
                Some((unsigned, _)) if claims(&fact).is_some() => format!("{unsigned}.unsigned"),
                _ => fact,
            };
            facts.insert(name.clone(), harmless);
        }
        let expires = login.expires.as_ref().and_then(|pointer| value_at(file, pointer)?.as_u64());
        Some(Self {
            access: text_at(file, &login.access_token)?,
            refresh: login.refresh_token.as_ref().and_then(|pointer| text_at(file, pointer)),
            expires: expires.map(|milliseconds| Time::default().plus(Duration::from_millis(milliseconds))),
            facts,
        })
    }

    pub(crate) fn load(store: &Store, agent: &str) -> Result<Self> {
        let tokens =
            std::fs::read(path(store, agent)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        tokens.ok_or_else(|| {
            Error::new(format!("the login of {agent} is gone, or damaged"))
                .fix(format!("log in again: gabion login {agent}"))
        })
    }

    /// The caller holds the lock.
    pub(crate) fn save(&self, store: &Store, agent: &str) -> Result<()> {
        let path = path(store, agent);
        let content = serde_json::to_vec(self).cannot("write a login")?;
        gabion_store::write_durably(&path, &content).cannot_on("write", &path)
    }
}

impl StoredLogin {
    pub fn find(store: &Store, profile: &Profile) -> Option<Self> {
        let may_hold = profile.login.as_ref().is_some_and(|login| !login.is_kept_inside());
        if !may_hold || !path(store, &profile.name).exists() {
            return None;
        }
        Some(Self { store: store.clone(), agent: profile.name.clone() })
    }

    pub fn tokens(&self) -> Result<Tokens> {
        Tokens::load(&self.store, &self.agent)
    }
}

impl gabion_net::Login for StoredLogin {
    /// It reads the file each time, so a logout counts at once.
    fn token(&self) -> Result<String> {
        Ok(self.tokens()?.access)
    }
}
