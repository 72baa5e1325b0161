//! Puts secrets in the place of their placeholders, and keeps the sandbox's own credentials from the server.
//!
//! A secret goes only in the headers and parameters where servers expect a credential. In any other, a server might
//! store it or show it. The secrets that the policy gives to a request's destination are called `bound` here.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use percent_encoding::utf8_percent_encode;

use super::head::query_parameters;
use crate::percent::PERCENT_ENCODED;
use crate::secret::Secret;

/// A header holds a credential if its name ends with one of these.
const CREDENTIAL_HEADER_ENDINGS: [&str; 11] = [
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "secret",
    "token",
];
/// A header with one of these in its name holds no credential, whatever its ending.
const ORDINARY_HEADER_PARTS: [&str; 9] = [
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
/// The names of the query parameters that hold credentials, without their hyphens and underscores.
const CREDENTIAL_PARAMETERS: [&str; 7] =
    ["accesstoken", "apikey", "apitoken", "authtoken", "clientsecret", "oauthtoken", "privatetoken"];
/// These parameters name other things too, so only a value of [`MIN_KEY_LENGTH`] or more is taken for a credential.
const AMBIGUOUS_PARAMETERS: [&str; 2] = ["key", "token"];
const MIN_KEY_LENGTH: usize = 30;
/// The longest authentication scheme that may come before a placeholder, with its separator.
const MAX_SCHEME_LENGTH: usize = 20;
/// Beside a placeholder in Basic authentication, a longer user name could be a token of the sandbox's own.
const MAX_USER_LENGTH: usize = 39;
/// The same for a password.
const MAX_PASSWORD_LENGTH: usize = 15;

/// A part of a header's value or of a query.
enum Segment {
    Text(String),
    /// A placeholder, by the index of its secret among the bound ones.
    Secret(usize),
}

impl Segment {
    fn parse(text: &str, bound: &[&Secret]) -> Self {
        match bound.iter().position(|secret| secret.placeholder == text) {
            Some(index) => Self::Secret(index),
            None => Self::Text(text.to_owned()),
        }
    }
}

/// The value of a header that has a placeholder in it.
struct HeaderTemplate {
    segments: Vec<Segment>,
    /// Whether the segments are `USER:PASSWORD`, which has to be encoded again for Basic authentication.
    is_basic: bool,
}

/// The credentials of one request, which are put back once the values of the secrets are known.
pub(super) struct Credentials {
    headers: Vec<(HeaderName, HeaderTemplate)>,
    query: Option<Vec<Segment>>,
    /// The names of the headers that held credentials of the sandbox's own, which are not put back.
    pub dropped: Vec<String>,
}

impl Credentials {
    /// Takes every credential out of `headers`. The error says what is wrong with the query.
    pub fn extract(headers: &mut HeaderMap, query: Option<&str>, bound: &[&Secret]) -> Result<Self, String> {
        let query = query.map(|query| parse_query(query, bound)).transpose()?;
        let mut credentials = Self { headers: Vec::new(), query, dropped: Vec::new() };
        let names: Vec<HeaderName> =
            headers.keys().filter(|name| is_credential_header(name.as_str())).cloned().collect();
        for name in names {
            let values = headers.get_all(&name);
            let template = if may_carry_secret(&name) {
                values.iter().find_map(|value| parse_header(value.to_str().ok()?, bound))
            } else {
                None
            };
            if template.is_none() || values.iter().count() > 1 {
                credentials.dropped.push(name.to_string());
            }
            headers.remove(&name);
            if let Some(template) = template {
                credentials.headers.push((name, template));
            }
        }
        Ok(credentials)
    }

    /// Whether the request has the placeholder of the bound secret with this index.
    pub fn uses_secret(&self, index: usize) -> bool {
        let in_headers = self.headers.iter().flat_map(|(_, template)| &template.segments);
        let mut segments = in_headers.chain(self.query.iter().flatten());
        segments.any(|segment| matches!(segment, Segment::Secret(used) if *used == index))
    }

    /// Puts the headers back with the `values` of the bound secrets in them, and returns the query with the same.
    pub fn fill_in(
        &self,
        headers: &mut HeaderMap,
        values: &[String],
    ) -> Result<Option<String>, hyper::http::Error> {
        for (name, template) in &self.headers {
            let mut text = render(&template.segments, values, str::to_owned);
            if template.is_basic {
                text = format!("Basic {}", STANDARD.encode(text));
            }
            let mut value = HeaderValue::try_from(text)?;
            // HTTP/2 then does not compress it together with what the sandbox wrote (RFC 7541, section 7.1).
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let percent_encode = |value: &str| utf8_percent_encode(value, PERCENT_ENCODED).to_string();
        Ok(self.query.as_ref().map(|segments| render(segments, values, percent_encode)))
    }
}

/// Joins the segments, with the encoded value of each secret in the place of its placeholder.
fn render(segments: &[Segment], values: &[String], encode: impl Fn(&str) -> String) -> String {
    let mut rendered = String::new();
    for segment in segments {
        match segment {
            Segment::Text(text) => rendered.push_str(text),
            Segment::Secret(index) => rendered.push_str(&encode(&values[*index])),
        }
    }
    rendered
}

fn is_credential_header(name: &str) -> bool {
    let last_word = name.rsplit(['-', '_']).next().unwrap_or_default();
    // `pat`, for a personal access token, counts only as a whole word, since ordinary words end with it too.
    let has_ending =
        last_word == "pat" || CREDENTIAL_HEADER_ENDINGS.iter().any(|ending| last_word.ends_with(ending));
    has_ending && !ORDINARY_HEADER_PARTS.iter().any(|part| name.replace('_', "-").contains(part))
}

/// Servers keep and show cookies and the metadata of stored objects, and a proxy's login is not for the destination.
fn may_carry_secret(name: &HeaderName) -> bool {
    name != "cookie" && name != "proxy-authorization" && !name.as_str().contains("meta")
}

/// Returns `None` unless the credential in the header's value is a placeholder.
fn parse_header(value: &str, bound: &[&Secret]) -> Option<HeaderTemplate> {
    parse_token(value, bound).or_else(|| parse_basic(value, bound))
}

/// Parses a placeholder that stands alone, or after a scheme such as `Bearer ` or `Token token=`.
fn parse_token(value: &str, bound: &[&Secret]) -> Option<HeaderTemplate> {
    let token_start = match value.rfind([' ', '=']) {
        Some(separator) if !value.ends_with('=') => separator + 1,
        _ => 0,
    };
    let (scheme, token) = value.split_at(token_start);
    let is_scheme = scheme.len() <= MAX_SCHEME_LENGTH
        && scheme.bytes().all(|byte| byte.is_ascii_alphabetic() || b" =-".contains(&byte));
    let token = Segment::parse(token, bound);
    if !is_scheme || !matches!(token, Segment::Secret(_)) {
        return None;
    }
    Some(HeaderTemplate { segments: vec![Segment::Text(scheme.to_owned()), token], is_basic: false })
}

/// Parses Basic authentication in which the user, the password or both are placeholders.
fn parse_basic(value: &str, bound: &[&Secret]) -> Option<HeaderTemplate> {
    let (scheme, encoded) = value.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let login = String::from_utf8(STANDARD_PAD_INDIFFERENT.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = login.split_once(':')?;
    let user = Segment::parse(user, bound);
    let password = Segment::parse(password, bound);
    let is_acceptable = match (&user, &password) {
        (Segment::Secret(_), Segment::Secret(_)) => true,
        (Segment::Secret(_), Segment::Text(password)) => password.len() <= MAX_PASSWORD_LENGTH,
        (Segment::Text(user), Segment::Secret(_)) => user.len() <= MAX_USER_LENGTH || user.contains('@'),
        (Segment::Text(_), Segment::Text(_)) => false,
    };
    if !is_acceptable {
        return None;
    }
    Some(HeaderTemplate { segments: vec![user, Segment::Text(":".to_owned()), password], is_basic: true })
}

/// Finds the placeholders in a query.
///
/// Leaving a parameter out could change what is asked for, so a credential of the sandbox's own is an error here.
fn parse_query(query: &str, bound: &[&Secret]) -> Result<Vec<Segment>, String> {
    let mut segments = Vec::new();
    // To most servers, what follows a semicolon is more of the same value, so no secret may go there.
    let mut follows_semicolon = false;
    for parameter in query.split_inclusive(['&', ';']) {
        let Some((name, value)) = query_parameters(parameter).next() else { continue };
        let bare_name = name.replace(['$', '-', '_'], "");
        let is_ambiguous = AMBIGUOUS_PARAMETERS.contains(&bare_name.as_str());
        let is_for_credential = is_ambiguous || CREDENTIAL_PARAMETERS.contains(&bare_name.as_str());
        let min_credential_length = if is_ambiguous { MIN_KEY_LENGTH } else { 1 };
        match Segment::parse(value, bound) {
            Segment::Secret(index)
                if is_for_credential
                    && !follows_semicolon
                    && let Some((written_name, rest)) = parameter.split_once('=') =>
            {
                let separator = &rest[value.len()..];
                segments.push(Segment::Text(format!("{written_name}=")));
                segments.push(Segment::Secret(index));
                segments.push(Segment::Text(separator.to_owned()));
            }
            Segment::Text(_) if is_for_credential && value.len() >= min_credential_length => {
                return Err(format!("its parameter {name} is a credential of the sandbox's own"));
            }
            _ => segments.push(Segment::Text(parameter.to_owned())),
        }
        follows_semicolon = !parameter.ends_with('&');
    }
    Ok(segments)
}
