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

/// Returns the scope for pulling from the repository in a path such as `/v2/NAME/blobs/DIGEST`.
fn pull_scope(url: &Url) -> Option<String> {
    let path = url.target.split('?').next()?.strip_prefix("/v2/")?;
    let name = path.rsplitn(3, '/').nth(2)?;
    Some(format!("repository:{name}:pull"))
}

impl Repository<'_> {
    /// Returns the value of `Authorization` that answers a reply of 401 from `url`, or `None` if that needs a login
    /// and there is none.
    ///
    /// Only the registry itself gets the user's login. A server that it redirects to gets an anonymous token, since a
    /// registry could otherwise have the user fetch what is private at another.
    pub(super) fn answer_challenge(&self, url: &Url, unauthorized: &Reply) -> Result<Option<String>> {
        let bearer_challenge = unauthorized
            .headers("www-authenticate")
            .filter_map(|challenge| challenge.split_once(' '))
            .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let is_registry = self.is_registry(url);
        let login = if is_registry { self.login()? } else { None };
        let Some((_, parameters)) = bearer_challenge else { return Ok(login.map(basic_authorization)) };

        let challenge = challenge_parameters(parameters);
        let demanded = challenge.get("scope").copied().unwrap_or_default();
        let scopes = if is_registry {
            self.scopes_with(demanded)
        } else if demanded.is_empty() {
            Vec::from_iter(pull_scope(url))
        } else {
            demanded.split_whitespace().map(str::to_owned).collect()
        };
        let realm = Url::parse(challenge.get("realm").unwrap_or(&""))?;
        let service = challenge.get("service").copied();
        let reply = self.with_retries(|| self.request_token(&realm, service, &scopes, login))?;
        if !is_registry && [401, 403].contains(&reply.status) {
            return Ok(None);
        }
        Ok(Some(format!("Bearer {}", self.read_token(&realm, reply)?)))
    }

    /// Returns the scope for this repository's actions, and those of the `demanded` scopes that go beyond it.
    ///
    /// Registries disagree on the action that allows a deletion: it is `delete`, `*` or `push`. Quay refuses a token
    /// with an action that it does not know. So such an action is asked for only when the registry has named it.
    fn scopes_with(&self, demanded: &str) -> Vec<String> {
        let resource = format!("repository:{}:", self.name);
        let is_own_action = |action: &str| self.actions.split(',').any(|own| own == action);
        let mut scopes = vec![format!("{resource}{}", self.actions)];
        for scope in demanded.split_whitespace() {
            let actions = scope.strip_prefix(&resource);
            if !actions.is_some_and(|actions| actions.split(',').all(is_own_action)) {
                scopes.push(scope.to_owned());
            }
        }
        scopes
    }

    /// Sends a request to the token server at `realm`. Without a login, it asks for an anonymous token.
    fn request_token(
        &self,
        realm: &Url,
        service: Option<&str>,
        scopes: &[String],
        login: Option<&Login>,
    ) -> Result<Reply> {
        let mut fields = Vec::new();
        if let Some(service) = service {
            fields.push(("service", service));
        }
        if let Some(login) = login
            && login.is_refresh_token
        {
            // OAuth has all scopes in one field.
            let scope = scopes.join(" ");
            fields.extend([
                ("scope", scope.as_str()),
                ("grant_type", "refresh_token"),
                ("client_id", "gabion"),
                ("refresh_token", &login.secret),
            ]);
            let headers = [("content-type", "application/x-www-form-urlencoded".to_owned())];
            return self.send_once("POST", realm, &headers, Payload::Bytes(encode_form(&fields).into()));
        }
        fields.extend(scopes.iter().map(|scope| ("scope", scope.as_str())));
        let mut url = realm.clone();
        url.append_query(&encode_form(&fields));
        let authorization = login.map(|login| ("authorization", basic_authorization(login)));
        self.send_once("GET", &url, authorization.as_slice(), no_body()?)
    }

    fn read_token(&self, realm: &Url, reply: Reply) -> Result<String> {
        let body = self.check_status(reply)?.read_body(MAX_TOKEN_REPLY_SIZE).cannot("read a token")?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        for field in ["token", "access_token"] {
            if let Some(token) = body[field].as_str()
                && !token.is_empty()
            {
                return Ok(token.to_owned());
            }
        }
        Err(Error::new(format!("{} gave no token for {}", realm.origin(), self.registry)))
    }
}
