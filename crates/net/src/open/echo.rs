//! Overwrites secrets in what a server sends, keeping its length.
//!
//! A secret may be split between two pieces, so the end of each is held back. How much depends only on the kinds of
//! its characters. If it depended on whether they begin a secret, a sandbox could guess one a character at a time.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use hyper::HeaderMap;
use hyper::body::Bytes;
use hyper::header::HeaderValue;
use memchr::memmem::Finder;

use super::credentials::ESCAPED;

const MASK: u8 = b'*';
/// A shorter piece of base64 would turn up by chance.
const SHORTEST_ENCODED: usize = 8;
/// A shorter part of a secret may be an ordinary word.
const SHORTEST_RUN: usize = 12;

/// The forms in which the secrets might come back.
pub(crate) struct Echoes {
    forms: Vec<Finder<'static>>,
    /// At least the length of the longest.
    reach: usize,
    are_tokens: bool,
}

fn is_of_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=%\\".contains(&byte)
}

fn forms_of(value: &str) -> Vec<String> {
    let in_json = value.replace('\\', "\\\\").replace('"', "\\\"");
    let mut forms = vec![in_json.replace('/', "\\/"), in_json, value.to_owned()];
    forms.push(percent_encoding::utf8_percent_encode(value, ESCAPED).to_string());
    // Servers differ over which characters they escape, and how, but leave these alone.
    let runs =
        value.split(|character: char| !character.is_ascii_alphanumeric() && !"-_.".contains(character));
    forms.extend(runs.filter(|run| run.len() >= SHORTEST_RUN).map(str::to_owned));
    // In base64 it may start at any of three places in a group. The characters at its ends depend on its neighbours.
    for (offset, engine) in (0..3).flat_map(|offset| [(offset, &STANDARD_NO_PAD), (offset, &URL_SAFE_NO_PAD)])
    {
        let encoded = engine.encode([&[0; 2][..offset], value.as_bytes()].concat());
        let own = encoded.get((offset * 4).div_ceil(3)..(offset + value.len()) * 4 / 3);
        forms.extend(own.filter(|own| own.len() >= SHORTEST_ENCODED).map(str::to_owned));
    }
    forms
}

impl Echoes {
    pub fn of<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let mut forms: Vec<String> = values.filter(|value| !value.is_empty()).flat_map(forms_of).collect();
        forms.sort_unstable();
        forms.dedup();
        Self {
            reach: forms.iter().map(String::len).max().unwrap_or(0).next_multiple_of(256),
            are_tokens: forms.iter().all(|form| form.bytes().all(is_of_token)),
            forms: forms.iter().map(|form| Finder::new(form).into_owned()).collect(),
        }
    }

    /// `None` if there is nothing to overwrite.
    fn masked(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut masked: Option<Vec<u8>> = None;
        for form in &self.forms {
            for start in form.find_iter(bytes) {
                masked.get_or_insert_with(|| bytes.to_vec())[start..][..form.needle().len()].fill(MASK);
            }
        }
        masked
    }

    pub fn scrub_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Some(masked) = self.masked(value.as_bytes()) {
                *value = HeaderValue::try_from(masked).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }

    /// How many bytes at the end could be the start of some secret or other.
    fn doubtful(&self, bytes: &[u8]) -> usize {
        let could_be =
            |byte: &&u8| if self.are_tokens { is_of_token(**byte) } else { !byte.is_ascii_control() };
        bytes.iter().rev().take(self.reach).take_while(could_be).count()
    }
}

pub(super) struct Scrubber {
    pub echoes: Arc<Echoes>,
    /// The doubtful end of what came so far, as it came, and how much of that has been let go.
    tail: Vec<u8>,
    released: usize,
    /// The rest of it, with any secret overwritten.
    held: Bytes,
}

impl Scrubber {
    pub fn new(echoes: Arc<Echoes>) -> Self {
        Self { echoes, tail: Vec::new(), released: 0, held: Bytes::new() }
    }

    /// How much of a large piece to push by itself, so that the rest needs no joining to what is held.
    pub fn first_part(&self, piece: &[u8]) -> usize {
        let is_worth_it = !self.tail.is_empty() && piece.len() > 64 * 1024;
        let end = piece.iter().take(self.echoes.reach).position(u8::is_ascii_control).filter(|_| is_worth_it);
        end.map_or(piece.len(), |end| end + 1)
    }

    /// Returns what may be passed on. With `is_whole` that is all of it.
    pub fn push(&mut self, piece: Bytes, is_whole: bool) -> Bytes {
        let all = if self.tail.is_empty() { piece } else { Bytes::from([&self.tail, &piece[..]].concat()) };
        let mut masked = self.echoes.masked(&all);
        // A secret that ended in the tail may have begun before it.
        if self.held != self.tail[self.released..] {
            let earlier =
                masked.get_or_insert_with(|| all.to_vec())[self.released..].iter_mut().zip(&self.held);
            earlier.filter(|(_, held)| **held == MASK).for_each(|(byte, _)| *byte = MASK);
        }
        let doubt = all.len() - self.echoes.doubtful(&all);
        let (start, end) = (self.released, if is_whole { all.len() } else { doubt.max(self.released) });
        (self.tail, self.released) = (all[doubt..].to_vec(), end - doubt);
        let masked = masked.map_or(all, Bytes::from);
        self.held = masked.slice(end..);
        masked.slice(start..end)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Lets go of what is held. If a secret goes on from there, the rest of it is still overwritten.
    pub fn release(&mut self) -> Bytes {
        self.released = self.tail.len();
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scrubber(secret: &str) -> Scrubber {
        Scrubber::new(Arc::new(Echoes::of([secret].into_iter())))
    }

    proptest! {
        #[test]
        fn where_a_reply_is_split_makes_no_difference(
            secret in "[a-z0-9/+\" ]{12,300}",
            around in proptest::collection::vec("[A-Z\n]{0,400}", 3),
            size in 1_usize..700,
        ) {
            let mut scrubber = scrubber(&secret);
            let pieces = around.join(&secret).into_bytes();
            let mut passed: Vec<u8> =
                pieces.chunks(size).flat_map(|piece| scrubber.push(Bytes::copy_from_slice(piece), false)).collect();
            passed.extend(scrubber.release());
            prop_assert_eq!(String::from_utf8(passed).unwrap(), around.join(&"*".repeat(secret.len())));
        }

        #[test]
        fn base64_keeps_at_most_a_byte_at_each_end(secret in "[!-~]{12,60}", user in "[a-z]{0,5}") {
            let encoded = STANDARD_NO_PAD.encode(format!("{user}{secret}!"));
            let passed = scrubber(&secret).push(encoded.into(), true);
            prop_assert!(passed.iter().filter(|byte| **byte == MASK).count() * 6 > (secret.len() - 2) * 8);
        }
    }

    #[test]
    fn escapes_of_any_style_do_not_hide_a_secret() {
        for (slash, equals) in [("/", "\\u003d"), ("/", "%3D"), ("%2f", "%3d"), ("&#47;", "=")] {
            let echo = format!("made-up-first{slash}made-up-second{equals}");
            let passed = scrubber("made-up-first/made-up-second=").push(echo.into(), true);
            assert_eq!(passed, format!("*************{slash}**************{equals}"));
        }
    }

    #[test]
    fn a_good_guess_is_treated_like_a_bad_one() {
        let [good, bad] = ["say made-up-se", "say made-up-sx"]
            .map(|guess| scrubber("made-up-secret").push(guess.into(), false));
        assert_eq!(good, bad);
    }

    #[test]
    fn the_rest_of_a_secret_is_overwritten_after_a_pause() {
        let mut scrubber = scrubber("made-up-secret");
        let passed = [
            scrubber.push("a made".into(), false),
            scrubber.release(),
            scrubber.push("-up-secret\n".into(), false),
        ];
        assert_eq!(passed.concat(), b"a made**********\n");
    }
}
