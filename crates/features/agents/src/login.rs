//! An agent's login, whichever kind it is: one whose tokens Gabion holds, or one that stays inside the sandbox.

use gabion_base::{Context, Result};
use gabion_policy::agent::Profile;
use gabion_store::Store;

pub use crate::inside_login::InsideLogin;
pub use crate::sign_in::{open_in_browser, sign_in, unfinished};
use crate::stored_login::path;

/// Whether the agent's sandboxes get a login, of either kind.
pub fn exists(store: &Store, profile: &Profile) -> bool {
    match InsideLogin::of(store, profile) {
        Some(login) => login.exists(),
        None => path(store, &profile.name).exists(),
    }
}

/// Removes the agent's login, and returns false if there was none.
pub fn forget(store: &Store, agent: &str) -> Result<bool> {
    let _lock = store.lock_logins()?;
    let was_inside = crate::inside_login::forget(store, agent)?;
    let stored = path(store, agent);
    if !stored.exists() {
        return Ok(was_inside);
    }
    std::fs::remove_file(&stored).cannot_on("remove", &stored)?;
    Ok(true)
}
