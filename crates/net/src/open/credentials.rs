//! Swaps secrets for their placeholders, and keeps the sandbox's own credentials back.
//!
//! A secret goes only where servers expect one. In any other header it might be stored or shown.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::head::parameters;
use crate::secret::Secret;

/// All but what a URL never needs to escape.
pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

const ENDINGS: [&str; 12] = [
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "pat",
    "secret",
    "token",
];
/// Parts of the names of headers that have such an ending, and that are no credential.
const ORDINARY: [&str; 9] = [
    "cache-key",
    "continuation",
    "idempotency",
    "next-token",
    "page-token",
    "partition",
    "routing-key",
    "sec-websocket",
    "side-encryption",
];
/// Without their hyphens and underscores.
const PARAMETERS: [&str; 7] =
    ["accesstoken", "apikey", "apitoken", "authtoken", "clientsecret", "oauthtoken", "privatetoken"];
/// These name other things too, so only a long value is taken for a credential.
const EVERYDAY_PARAMETERS: [&str; 2] = ["key", "token"];
const SHORTEST_KEY: usize = 30;
/// Beside a placeholder in Basic authentication, anything longer could be a token of the sandbox's own.
const LONGEST_USER: usize = 39;
const LONGEST_PASSWORD: usize = 15;

/// A text with placeholders in it, by their places among the secrets that are bound here.
enum Piece {
    Text(String),
    Secret(usize),
}

/// What has to be put back in a request once the values are known.
#[derive(Default)]
pub(super) struct Swaps {
    /// Each with whether it is Basic authentication.
    headers: Vec<(HeaderName, Vec<Piece>, bool)>,
    query: Option<Vec<Piece>>,
    /// The names of the headers that held credentials of the sandbox's own.
    pub dropped: Vec<String>,
}

fn is_credential(name: &str) -> bool {
    let last = name.rsplit(['-', '_']).next().unwrap_or_default();
    let has_ending = |ending: &&str| if *ending == "pat" { last == "pat" } else { last.ends_with(ending) };
    ENDINGS.iter().any(has_ending) && !ORDINARY.iter().any(|part| name.replace('_', "-").contains(part))
}

fn piece(text: &str, bound: &[&Secret]) -> Piece {
    bound
        .iter()
        .position(|secret| secret.placeholder == text)
        .map_or_else(|| Piece::Text(text.to_owned()), Piece::Secret)
}

/// `None` unless its credential is a placeholder.
fn parse(value: &str, bound: &[&Secret]) -> Option<(Vec<Piece>, bool)> {
    let (scheme, token) =
        value.split_at(value.rfind([' ', '=']).filter(|_| !value.ends_with('=')).map_or(0, |end| end + 1));
    let is_scheme =
        scheme.len() <= 20 && scheme.bytes().all(|byte| byte.is_ascii_alphabetic() || b" =-".contains(&byte));
    if let (true, secret @ Piece::Secret(_)) = (is_scheme, piece(token, bound)) {
        return Some((vec![Piece::Text(scheme.to_owned()), secret], false));
    }
    let (_, login) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let login = String::from_utf8(STANDARD_PAD_INDIFFERENT.decode(login.trim()).ok()?).ok()?;
    let (user, password) = login.split_once(':')?;
    let (user, password) = (piece(user, bound), piece(password, bound));
    let is_fine = match (&user, &password) {
        (Piece::Secret(_), Piece::Secret(_)) => true,
        (Piece::Secret(_), Piece::Text(password)) => password.len() <= LONGEST_PASSWORD,
        (Piece::Text(user), Piece::Secret(_)) => user.len() <= LONGEST_USER || user.contains('@'),
        (Piece::Text(_), Piece::Text(_)) => false,
    };
    is_fine.then(|| (vec![user, Piece::Text(":".to_owned()), password], true))
}

impl Swaps {
    /// Takes every credential out of `headers`. The error says what is wrong with the query.
    pub fn take(headers: &mut HeaderMap, query: Option<&str>, bound: &[&Secret]) -> Result<Self, String> {
        let mut swaps =
            Self { query: query.map(|query| parse_query(query, bound)).transpose()?, ..Self::default() };
        for name in headers.keys().filter(|name| is_credential(name.as_str())).cloned().collect::<Vec<_>>() {
            // Cookies and the metadata of stored objects are kept, and shown.
            let takes_secret =
                name != "cookie" && name != "proxy-authorization" && !name.as_str().contains("meta");
            let values = || headers.get_all(&name).iter();
            let found =
                values().find_map(|value| parse(value.to_str().ok()?, bound)).filter(|_| takes_secret);
            swaps.dropped.extend((found.is_none() || values().count() > 1).then(|| name.to_string()));
            headers.remove(&name);
            swaps.headers.extend(found.map(|(pieces, is_basic)| (name, pieces, is_basic)));
        }
        Ok(swaps)
    }

    pub fn uses(&self, secret: usize) -> bool {
        let mut pieces =
            self.headers.iter().flat_map(|(_, pieces, _)| pieces).chain(self.query.iter().flatten());
        pieces.any(|piece| matches!(piece, Piece::Secret(index) if *index == secret))
    }

    /// Returns the query. `values` are those of the bound secrets.
    pub fn put(
        &self,
        headers: &mut HeaderMap,
        values: &[String],
    ) -> Result<Option<String>, hyper::http::Error> {
        let join = |pieces: &[Piece], write: fn(&str) -> String| -> String {
            let text = |piece: &Piece| match piece {
                Piece::Text(text) => text.clone(),
                Piece::Secret(index) => write(&values[*index]),
            };
            pieces.iter().map(text).collect()
        };
        for (name, pieces, is_basic) in &self.headers {
            let text = join(pieces, str::to_owned);
            let mut value = HeaderValue::try_from(if *is_basic {
                format!("Basic {}", STANDARD.encode(text))
            } else {
                text
            })?;
            // HTTP/2 then does not compress it together with what the sandbox wrote.
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(self
            .query
            .as_ref()
            .map(|pieces| join(pieces, |value| utf8_percent_encode(value, ESCAPED).to_string())))
    }
}

/// Leaving a parameter out could change what is asked for, so a credential of the sandbox's own is an error.
fn parse_query(query: &str, bound: &[&Secret]) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut is_apart) = (Vec::new(), true);
    for written in query.split_inclusive(['&', ';']) {
        let Some((name, value)) = parameters(written).next() else { continue };
        let plain = name.replace(['$', '-', '_'], "");
        let is_everyday = EVERYDAY_PARAMETERS.contains(&plain.as_str());
        let is_known = is_everyday || PARAMETERS.contains(&plain.as_str());
        match (piece(value, bound), written.split_once('=')) {
            (secret @ Piece::Secret(_), Some((start, rest))) if is_known && is_apart => {
                pieces.extend([
                    Piece::Text(format!("{start}=")),
                    secret,
                    Piece::Text(rest[value.len()..].to_owned()),
                ]);
            }
            (Piece::Text(_), _) if is_known && value.len() >= if is_everyday { SHORTEST_KEY } else { 1 } => {
                return Err(format!("its parameter {name} is a credential of the sandbox's own"));
            }
            _ => pieces.push(Piece::Text(written.to_owned())),
        }
        // To most servers, what follows a semicolon is more of the same value.
        is_apart = written.ends_with('&');
    }
    Ok(pieces)
}
