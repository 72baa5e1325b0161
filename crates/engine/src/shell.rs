//! What `gabion shell` and the console's terminal have in common: which shell is started, and the keys that leave it running.

use std::ffi::OsString;

use gabion_base::{Error, Result};
use gabion_policy::{Isolation, Shell};

/// A script that starts the user's own shell if the sandbox has it, and otherwise bash or sh.
const START_SHELL: &str =
    r#"for shell in "$SHELL" bash sh; do command -v "$shell" > /dev/null && exec "$shell"; done"#;
/// Ctrl-P and then Ctrl-Q. The first key is passed on at once, since shells and editors use it.
const DETACH_KEYS: [u8; 2] = [16, 17];

/// Returns the command that starts a shell in the sandbox `name`. `is_typed` says whether its input comes from a terminal.
pub fn command(name: &str, tier: Isolation, is_typed: bool) -> Result<Vec<OsString>> {
    let words: &[&str] = match tier.capabilities().shell {
        Shell::None => {
            return Err(Error::new(format!("the {} tier has no shell", tier.name()))
                .fix(format!("run one command: gabion exec {name} -- python FILE")));
        }
        Shell::BuiltIn if is_typed => &["bash", "-i"],
        Shell::BuiltIn => &["bash"],
        Shell::Installed => &["sh", "-c", START_SHELL],
    };
    Ok(words.iter().map(OsString::from).collect())
}

/// Looks for the keys that detach from a command in what the user types.
#[derive(Default)]
pub struct DetachKeys {
    last_key: u8,
}

impl DetachKeys {
    /// If `keys` complete the sequence, removes it and all that follows, and returns true. The sequence may have begun with
    /// the last key of the previous call.
    pub fn cut_from(&mut self, keys: &mut Vec<u8>) -> bool {
        for index in 0..keys.len() {
            let previous = std::mem::replace(&mut self.last_key, keys[index]);
            if [previous, self.last_key] == DETACH_KEYS {
                keys.truncate(index.saturating_sub(1));
                return true;
            }
        }
        false
    }
}
