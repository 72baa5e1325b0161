//! Questions for the person at the terminal.

use std::io::{self, Write};

use rustix::stdio::{stderr, stdin};
use rustix::termios::{self, QueueSelector};

/// Whether someone can see a question and answer it.
pub fn is_possible() -> bool {
    termios::isatty(stdin())
        && termios::isatty(stderr())
        && termios::tcgetpgrp(stdin()).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// What was typed for a command that has ended, or sent by the terminal in reply to it, is no answer.
pub fn forget_typed() {
    let _ = termios::tcflush(stdin(), QueueSelector::IFlush);
}

/// One line, or `None` at the end of the input. It reads no further, so the rest stays for the next question.
pub fn line(question: &str) -> Option<String> {
    // In one write, so that the echo of a quick answer cannot land in the middle.
    let _ = io::stderr().write_all(format!("{question} ").as_bytes());
    let (mut answer, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" {
        if rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut byte)) != Ok(1) {
            let _ = writeln!(io::stderr());
            return None;
        }
        answer.extend(byte);
    }
    Some(String::from_utf8_lossy(&answer).trim().to_owned())
}

/// Asks until the answer is one of `choices` or its first letter, and returns that letter.
pub fn choice(question: &str, choices: &[&str]) -> Option<char> {
    loop {
        let answer = line(question)?.to_lowercase();
        if let Some(chosen) = choices.iter().find(|choice| answer == **choice || answer == choice[..1]) {
            return chosen.chars().next();
        }
        let letters: Vec<&str> = choices.iter().map(|choice| &choice[..1]).collect();
        let _ = writeln!(io::stderr(), "        type one of: {}", letters.join(" "));
    }
}

/// No, unless someone says yes.
pub fn confirm(question: &str) -> bool {
    is_possible()
        && line(&format!("gabion: {question} [y/N]"))
            .is_some_and(|answer| ["y", "yes"].contains(&answer.to_lowercase().as_str()))
}
