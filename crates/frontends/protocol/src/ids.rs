//! Makes and checks the ids of sandboxes, templates, volumes and the like.

use gabion_base::{Context, Result, hex};

/// Returns `length` random bytes, in hexadecimal.
pub fn random(length: usize) -> Result<String> {
    let mut bytes = vec![0; length];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .cannot("get random bytes")?;
    Ok(hex(&bytes))
}

/// Returns a random UUID, of version 4.
pub fn uuid() -> Result<String> {
    let digits = random(16)?;
    Ok(format!(
        "{}-{}-4{}-a{}-{}",
        &digits[..8],
        &digits[8..12],
        &digits[13..16],
        &digits[17..20],
        &digits[20..]
    ))
}

/// Whether `text` is a valid id, which is safe to use as a file's name.
pub fn is_id(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
