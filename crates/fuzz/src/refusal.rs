//! Checks the error with which a parser has refused its input.

use gabion_base::{Result, text};

/// Returns the value of a parser that has accepted its input. If it has refused it, this checks that the error has nothing in it
/// that a terminal acts on, since errors are printed.
#[track_caller]
pub fn check_refusal<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(error) => {
            let mut printed = error.message.chars().chain(error.fix.iter().flat_map(|fix| fix.chars()));
            assert!(!printed.any(text::is_unsafe), "{error:?}");
            None
        }
    }
}
