//! Answers a registry's demand for a login: with Basic authentication, or with a token from its token server.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_base::{Context, Error, Result};
use gabion_net::PERCENT_ENCODED;
use gabion_net::client::{Payload, Reply, Url};
use percent_encoding::utf8_percent_encode;
use serde_json::Value;

use super::credentials::Login;
use super::{Repository, no_body};

const MAX_TOKEN_REPLY_SIZE: u64 = 1 << 20;

/// Parses the `name="value",...` that follows `Bearer` in a `WWW-Authenticate` header. The names are put in lower case,
/// and the first value of each counts.
pub fn challenge_parameters(mut rest: &str) -> BTreeMap<String, &str> {
    let mut parameters = BTreeMap::new();
    while let Some((name, after_name)) = rest.split_once('=') {
        let value_and_rest = match after_name.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"'),
            None => after_name.split_once(','),
        };
        let (value, after_value) = value_and_rest.unwrap_or((after_name, ""));
        parameters.entry(name.trim_matches([',', ' ']).to_ascii_lowercase()).or_insert(value);
        rest = after_value;
    }
    parameters
}

fn basic_authorization(login: &Login) -> String {
    format!("Basic {}", STANDARD.encode(format!("{}:{}", login.user, login.secret)))
}

fn encode_form(fields: &[(&str, &str)]) -> String {
    let encoded: Vec<String> = fields
        .iter()
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, PERCENT_ENCODED)))
        .collect();
    encoded.join("&")
}

impl Repository {
    /// Returns the value of `Authorization` that answers a reply of 401, or `None` if that needs a login and the user
    /// has none.
    pub(super) fn answer_challenge(&self, unauthorized: &Reply) -> Result<Option<String>> {
        let bearer_challenge = unauthorized
            .headers("www-authenticate")
            .filter_map(|challenge| challenge.split_once(' '))
            .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let login = self.login()?;
        match bearer_challenge {
            Some((_, parameters)) => {
                let token = self.fetch_token(&challenge_parameters(parameters), login)?;
                Ok(Some(format!("Bearer {token}")))
            }
            None => Ok(login.map(basic_authorization)),
        }
    }

    /// Asks the token server that the challenge names. Without a login, it asks for an anonymous token.
    fn fetch_token(&self, challenge: &BTreeMap<String, &str>, login: Option<&Login>) -> Result<String> {
        let mut url = Url::parse(challenge.get("realm").unwrap_or(&""))?;
        let scope = format!("repository:{}:{}", self.name, self.actions);
        let mut fields = Vec::new();
        if let Some(service) = challenge.get("service") {
            fields.push(("service", *service));
        }
        fields.push(("scope", &scope));

        let reply = if let Some(login) = login
            && login.is_refresh_token
        {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "gabion"),
                ("refresh_token", &login.secret),
            ]);
            let headers = [("content-type", "application/x-www-form-urlencoded".to_owned())];
            self.send_once("POST", &url, &headers, Payload::Bytes(encode_form(&fields).into()))?
        } else {
            url.append_query(&encode_form(&fields));
            let authorization = login.map(|login| ("authorization", basic_authorization(login)));
            self.send_once("GET", &url, authorization.as_slice(), no_body()?)?
        };

        let body = self.check_status(reply)?.read_body(MAX_TOKEN_REPLY_SIZE).cannot("read a token")?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        for field in ["token", "access_token"] {
            if let Some(token) = body[field].as_str()
                && !token.is_empty()
            {
                return Ok(token.to_owned());
            }
        }
        Err(Error::new(format!("{} gave no token for {}", url.origin(), self.registry)))
    }
}
