//! The secrets that the gateway puts in the place of placeholders, and the values that it scrubs from replies.

use std::sync::{Arc, Mutex};

use gabion_base::{Context, Result};
use gabion_policy::HeaderRule;

use crate::scrub::SecretPatterns;
use crate::sync::lock;

/// How many earlier tokens of logins are still scrubbed from replies, for each secret.
const REMEMBERED_TOKENS: usize = 4;
/// How many secrets of header rules that have been replaced are still scrubbed from replies.
const REMEMBERED_HEADER_VALUES: usize = 16;

/// A value that the sandbox may use, but never sees.
#[derive(Clone)]
pub struct Secret {
    pub name: String,
    /// What the sandbox has instead of the value.
    pub placeholder: String,
    /// The real value. For a login, this is the token that it had when the sandbox started.
    pub value: String,
    /// Where to get the current value, if it can change.
    pub login: Option<Arc<dyn Login>>,
}

/// An agent's login that is kept outside the sandbox.
pub trait Login: Send + Sync {
    /// Returns the token as it is now, since the user may have logged in again, or out. It may block.
    fn token(&self) -> Result<String>;
}

/// A sandbox's secrets.
#[derive(Default)]
pub(crate) struct Keyring {
    pub secrets: Vec<Secret>,
    scrub_list: Mutex<ScrubList>,
}

/// The values that are scrubbed from replies, besides those that the secrets had at the start.
#[derive(Default)]
struct ScrubList {
    /// The tokens that logins have had since the start, oldest first.
    tokens: Vec<String>,
    /// The secrets of header rules, oldest first.
    header_values: Vec<String>,
    /// The patterns for all of the values. They are built when they are first needed after a change.
    patterns: Option<Arc<SecretPatterns>>,
}

impl Keyring {
    pub fn new(secrets: Vec<Secret>) -> Self {
        Self { secrets, scrub_list: Mutex::default() }
    }

    /// Returns a secret's current value. If that is a new token, it is scrubbed from replies from now on.
    pub async fn current_value(&self, secret: &Secret) -> Result<String> {
        let Some(login) = secret.login.clone() else { return Ok(secret.value.clone()) };
        let token = tokio::task::spawn_blocking(move || login.token()).await.cannot("read a login")??;
        let mut list = lock(&self.scrub_list);
        if token != secret.value && !list.tokens.contains(&token) {
            keep_newest(&mut list.tokens, REMEMBERED_TOKENS * self.secrets.len());
            list.tokens.push(token.clone());
            list.patterns = None;
        }
        Ok(token)
    }

    /// Has the secrets of a new policy's header rules scrubbed from replies.
    pub fn note_headers(&self, rules: &[HeaderRule]) {
        let mut values: Vec<String> =
            rules.iter().flat_map(|rule| &rule.secrets).map(|(_, value)| value.clone()).collect();
        values.sort_unstable();
        values.dedup();
        let mut list = lock(&self.scrub_list);
        list.header_values.retain(|earlier| !values.contains(earlier));
        keep_newest(&mut list.header_values, REMEMBERED_HEADER_VALUES);
        list.header_values.extend(values);
        list.patterns = None;
    }

    /// Returns the patterns for everything that has to be scrubbed from a reply.
    pub fn patterns(&self) -> Arc<SecretPatterns> {
        let ScrubList { tokens, header_values, patterns } = &mut *lock(&self.scrub_list);
        let values = self.secrets.iter().map(|secret| &secret.value).chain(&*tokens).chain(&*header_values);
        patterns.get_or_insert_with(|| Arc::new(SecretPatterns::new(values.map(String::as_str)))).clone()
    }
}

/// Removes all but the last `count` values.
fn keep_newest(values: &mut Vec<String>, count: usize) {
    values.drain(..values.len().saturating_sub(count));
}
