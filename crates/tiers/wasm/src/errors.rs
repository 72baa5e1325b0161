//! Turns Wasmtime's errors into exit statuses and messages.

use gabion_base::{Error, text};
use gabion_light::Outcome;
use wasmtime::{Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

/// The limit on the characters that are quoted, because a program chooses the names that appear in its errors.
const MAX_REASON_LENGTH: usize = 400;

fn truncate_and_escape(untrusted: &str) -> String {
    text::escape(untrusted.chars().take(MAX_REASON_LENGTH).collect::<String>())
}

/// Returns `error` with its causes, in a form that is safe to print.
pub fn reason(error: &wasmtime::Error) -> String {
    truncate_and_escape(&format!("{error:#}"))
}

/// Returns the error for the program `name`, which could not be linked.
pub fn link_error(name: &str, error: &wasmtime::Error) -> Error {
    Error::new(format!("cannot run {name}: {}", reason(error)))
        .fix("build it as a command for WASI 0.1 or 0.2, which is all that this tier offers")
}

/// Returns the outcome of a program that has exited or trapped. A trap gets the status of the signal that a native
/// program would have died of.
pub fn outcome(name: &str, error: &wasmtime::Error) -> Outcome {
    if let Some(I32Exit(code)) = error.downcast_ref() {
        return Ok(*code as u8);
    }
    let function =
        error.downcast_ref::<WasmBacktrace>().and_then(|trace| trace.frames().first()?.func_name());
    let location = match function {
        Some(function) => format!(", in {}", truncate_and_escape(function)),
        None => String::new(),
    };
    let (signal, what) = match error.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => (libc::SIGSEGV, "overflowed its stack".to_owned()),
        Some(trap) => {
            (libc::SIGABRT, format!("trapped: {}", trap.to_string().trim_start_matches("wasm trap: ")))
        }
        None => (libc::SIGABRT, format!("trapped: {}", truncate_and_escape(&error.root_cause().to_string()))),
    };
    Err((128 + signal as u8, Error::new(format!("{name} {what}{location}"))))
}
