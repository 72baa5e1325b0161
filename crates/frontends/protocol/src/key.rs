//! An API key: a name that owns sandboxes, templates, volumes and secrets, and from which their tokens are derived.

use gabion_base::{Result, Time, digest, hex};
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::ids::random;

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    pub created: Time,
    pub quotas: Quotas,
    /// The tokens of the key's sandboxes and volumes are derived from the salt, so a new salt revokes them all.
    salt: String,
}

/// How many things of each kind a key may own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Quotas {
    pub sandboxes: usize,
    /// This counts the builds and snapshots from which a sandbox can still be started.
    pub templates: usize,
    pub volumes: usize,
    pub secrets: usize,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 1024, templates: 256, volumes: 64, secrets: 256 }
    }
}

impl Key {
    pub fn new(name: &str) -> Result<Self> {
        Ok(Self { name: name.to_owned(), created: Time::now(), quotas: Quotas::default(), salt: random(32)? })
    }

    /// Returns the key with a new salt, with which none of its earlier tokens works.
    pub fn with_new_salt(self) -> Result<Self> {
        Ok(Self { salt: random(32)?, ..self })
    }

    /// Returns a digest of the salt, by which a token's record shows whether it has been revoked.
    pub fn salt_digest(&self) -> String {
        digest(self.salt.as_bytes())
    }

    /// Derives the token that gives one kind of access (`purpose`) to one of the key's things (`id`).
    pub fn derive_token(&self, purpose: &str, id: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.salt.as_bytes());
        hex(hmac::sign(&key, format!("{purpose} {id}").as_bytes()).as_ref())
    }
}

/// Returns a random token in E2B's format, which belongs to no key yet.
pub fn new_token() -> Result<String> {
    Ok(format!("e2b_{}", random(20)?))
}

/// Compares two tokens by their digests, so that the time taken says nothing about where they differ.
pub fn tokens_match(given: &str, expected: &str) -> bool {
    digest(given.as_bytes()) == digest(expected.as_bytes())
}
