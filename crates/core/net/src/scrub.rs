//! Overwrites secrets in what a server sends, keeping its length.
//!
//! A secret may be split between two chunks, so the end of each chunk is delayed until the next one comes. How much is
//! delayed depends only on the kinds of its characters. If it depended on whether they begin a secret, a sandbox could
//! guess a secret one character at a time.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use hyper::HeaderMap;
use hyper::body::Bytes;
use hyper::header::HeaderValue;
use memchr::memmem::Finder;

use crate::percent::PERCENT_ENCODED;

const MASK: u8 = b'*';
/// A shorter piece of base64 would turn up by chance.
const MIN_BASE64_LENGTH: usize = 8;
/// A shorter part of a secret may be an ordinary word.
const MIN_PART_LENGTH: usize = 12;
/// Above this size, a chunk is worth splitting so that it does not have to be copied.
const LARGE_CHUNK_SIZE: usize = 64 * 1024;

/// The forms in which a server might send the secrets back.
pub(crate) struct SecretPatterns {
    finders: Vec<Finder<'static>>,
    /// The length of the longest form, rounded up.
    max_length: usize,
    /// Whether every form consists only of bytes for which [`is_token_byte`] holds.
    are_all_tokens: bool,
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=%\\".contains(&byte)
}

/// Returns a secret as it is, and as it would look in JSON, in a URL and in base64.
fn encoded_forms(value: &str) -> Vec<String> {
    let in_json = value.replace('\\', "\\\\").replace('"', "\\\"");
    let in_url = percent_encoding::utf8_percent_encode(value, PERCENT_ENCODED).to_string();
    let mut forms = vec![in_json.replace('/', "\\/"), in_json, value.to_owned(), in_url];

    // Servers differ over which characters they escape, and how, but all leave the parts between those alone.
    let may_be_escaped = |character: char| !character.is_ascii_alphanumeric() && !"-_.".contains(character);
    forms.extend(value.split(may_be_escaped).filter(|part| part.len() >= MIN_PART_LENGTH).map(str::to_owned));

    // In base64 the secret may start at any of the three bytes of a group. The characters at its ends depend on its
    // neighbours too, so only those in between are looked for.
    for offset in 0..3 {
        for engine in [&STANDARD_NO_PAD, &URL_SAFE_NO_PAD] {
            let encoded = engine.encode([&[0; 2][..offset], value.as_bytes()].concat());
            let start = (offset * 4).div_ceil(3);
            let end = (offset + value.len()) * 4 / 3;
            if let Some(middle) = encoded.get(start..end)
                && middle.len() >= MIN_BASE64_LENGTH
            {
                forms.push(middle.to_owned());
            }
        }
    }
    forms
}

impl SecretPatterns {
    pub fn new<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let mut forms: Vec<String> =
            values.filter(|value| !value.is_empty()).flat_map(encoded_forms).collect();
        forms.sort_unstable();
        forms.dedup();
        Self {
            max_length: forms.iter().map(String::len).max().unwrap_or(0).next_multiple_of(256),
            are_all_tokens: forms.iter().all(|form| form.bytes().all(is_token_byte)),
            finders: forms.iter().map(|form| Finder::new(form).into_owned()).collect(),
        }
    }

    /// Returns a copy of the bytes with every secret overwritten, or `None` if there is nothing to overwrite.
    fn masked(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut masked: Option<Vec<u8>> = None;
        for finder in &self.finders {
            for start in finder.find_iter(bytes) {
                let copy = masked.get_or_insert_with(|| bytes.to_vec());
                copy[start..][..finder.needle().len()].fill(MASK);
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

    /// Returns how many bytes at the end could be the start of a secret, going only by the kinds of those bytes.
    fn tail_length(&self, bytes: &[u8]) -> usize {
        let could_be_in_secret =
            |byte: u8| if self.are_all_tokens { is_token_byte(byte) } else { !byte.is_ascii_control() };
        bytes.iter().rev().take(self.max_length).take_while(|byte| could_be_in_secret(**byte)).count()
    }
}

/// Overwrites the secrets in one stream, which comes in chunks.
pub(crate) struct Scrubber {
    pub patterns: Arc<SecretPatterns>,
    /// The end of the stream so far that could be the start of a secret, exactly as it came.
    tail: Vec<u8>,
    /// How many bytes of `tail` have been passed on already.
    released: usize,
    /// The rest of `tail`, which has not been passed on, with any secret overwritten.
    delayed: Bytes,
}

impl Scrubber {
    pub fn new(patterns: Arc<SecretPatterns>) -> Self {
        Self { patterns, tail: Vec::new(), released: 0, delayed: Bytes::new() }
    }

    /// Returns how much of a chunk to push first.
    ///
    /// Joining a large chunk to the tail would copy it. So it is split after an early control character, where the
    /// tail becomes empty, and the rest needs no joining.
    pub fn split_point(&self, chunk: &[u8]) -> usize {
        if !self.tail.is_empty()
            && chunk.len() > LARGE_CHUNK_SIZE
            && let Some(index) = chunk.iter().take(self.patterns.max_length).position(u8::is_ascii_control)
        {
            return index + 1;
        }
        chunk.len()
    }

    /// Takes the next chunk, and returns what may be passed on now. With `is_last`, nothing is delayed.
    pub fn push(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        let joined =
            if self.tail.is_empty() { chunk } else { Bytes::from([&self.tail, &chunk[..]].concat()) };
        let mut masked = self.patterns.masked(&joined);
        // A secret that ended in the tail may have begun before it, so that this search does not find it again. What
        // was overwritten then has to stay so.
        if self.delayed != self.tail[self.released..] {
            let copy = masked.get_or_insert_with(|| joined.to_vec());
            for (byte, earlier) in copy[self.released..].iter_mut().zip(&self.delayed) {
                if *earlier == MASK {
                    *byte = MASK;
                }
            }
        }

        let tail_start = joined.len() - self.patterns.tail_length(&joined);
        let start = self.released;
        let end = if is_last { joined.len() } else { tail_start.max(start) };
        self.tail = joined[tail_start..].to_vec();
        self.released = end - tail_start;
        let masked = masked.map_or(joined, Bytes::from);
        self.delayed = masked.slice(end..);
        masked.slice(start..end)
    }

    pub fn has_delayed_bytes(&self) -> bool {
        !self.delayed.is_empty()
    }

    /// Returns the delayed bytes. If a secret goes on from there, the rest of it is still overwritten.
    pub fn release(&mut self) -> Bytes {
        self.released = self.tail.len();
        std::mem::take(&mut self.delayed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scrubber(secret: &str) -> Scrubber {
        Scrubber::new(Arc::new(SecretPatterns::new([secret].into_iter())))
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
