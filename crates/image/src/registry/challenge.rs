//! Answers a registry's demand for a login: with Basic authentication, or with a token from its token server.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_base::{Context, Error, Result};
use gabion_net::ESCAPED;
use gabion_net::client::{Payload, Reply, Url};
use percent_encoding::utf8_percent_encode;

use super::Remote;
use super::credentials::Login;

const LARGEST_TOKEN_REPLY: u64 = 1 << 20;

/// Those of `Bearer name="value",...`, with their names in lower case.
pub fn challenge_parameters(mut rest: &str) -> BTreeMap<String, &str> {
    let mut found = BTreeMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let (value, more) = after
            .strip_prefix('"')
            .map_or(after.split_once(','), |quoted| quoted.split_once('"'))
            .unwrap_or((after, ""));
        found.entry(name.trim_matches([',', ' ']).to_ascii_lowercase()).or_insert(value);
        rest = more;
    }
    found
}

fn basic(login: &Login) -> String {
    format!("Basic {}", STANDARD.encode(format!("{}:{}", login.user, login.secret)))
}

impl Remote {
    /// The value for `Authorization`.
    pub(super) fn answer(&self, demand: &Reply) -> Result<Option<String>> {
        let mut challenges =
            demand.headers("www-authenticate").filter_map(|challenge| challenge.split_once(' '));
        let Some((_, challenge)) = challenges.find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(self.login()?.map(basic));
        };
        let (asked, login) = (challenge_parameters(challenge), self.login()?);
        let mut url = Url::parse(asked.get("realm").unwrap_or(&""))?;
        let scope = format!("repository:{}:{}", self.repository, self.actions);
        let mut fields: Vec<(&str, &str)> = asked
            .get("service")
            .map(|service| ("service", *service))
            .into_iter()
            .chain([("scope", &*scope)])
            .collect();
        let form = |fields: &[(&str, &str)]| {
            fields
                .iter()
                .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)))
                .collect::<Vec<_>>()
                .join("&")
        };
        let reply = if let Some(login) = login.filter(|login| login.is_refresh_token) {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "gabion"),
                ("refresh_token", &login.secret),
            ]);
            let kind = ("content-type", "application/x-www-form-urlencoded".to_owned());
            self.send("POST", &url, &[kind], Payload::Bytes(form(&fields).into()))
        } else {
            url.target += &format!("{}{}", if url.target.contains('?') { '&' } else { '?' }, form(&fields));
            self.send(
                "GET",
                &url,
                &Vec::from_iter(login.map(|login| ("authorization", basic(login)))),
                super::nothing()?,
            )
        };
        let told = self.expect(reply?)?.whole(LARGEST_TOKEN_REPLY).cannot("read a token")?;
        let told: serde_json::Value = serde_json::from_slice(&told).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|name| told[name].as_str().filter(|token| !token.is_empty()));
        let token = token
            .ok_or_else(|| Error::new(format!("{} gave no token for {}", url.origin(), self.registry)))?;
        Ok(Some(format!("Bearer {token}")))
    }
}
