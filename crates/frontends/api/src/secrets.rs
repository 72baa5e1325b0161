//! Secrets, which a sandbox's network rules can put in headers. The server writes a secret's value and supervisors
//! read it, but no call returns it.

use std::collections::BTreeMap;

use gabion_base::Time;
use gabion_http::{Failure, Outcome, PageItem, Reply};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_store::{HeaderPart, Store};
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::call::Call;
use crate::node::keyring::Changes;
use crate::records::json_table::JsonTable;
use crate::records::notes::check_size_of;
use crate::{key_files, keys};

const MAX_VALUE_SIZE: usize = 16 * 1024;
const PLACEHOLDER_START: &str = "${e2b.";

/// The record of a secret, without its value.
#[derive(Serialize, Deserialize)]
pub struct Secret {
    id: String,
    name: String,
    /// If the secret has a random name, rules can refer to it only by that.
    random_name: Option<String>,
    version: u64,
    metadata: BTreeMap<String, String>,
    created: Time,
    updated: Time,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct SecretRequest {
    name: Option<String>,
    /// This takes any type, so that no error of the parser's repeats the secret.
    value: Value,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

/// A secret as the API describes it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SecretInfo {
    #[serde(rename = "secretID")]
    secret_id: String,
    name: String,
    current_version: u64,
    metadata: BTreeMap<String, String>,
    created_at: Time,
    updated_at: Time,
    randomized_placeholder: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

pub fn table(store: &Store, key: &Key) -> JsonTable<Secret> {
    JsonTable::at(keys::directory(store, key, "secrets"))
}

impl Secret {
    fn name_in_rules(&self) -> &str {
        self.random_name.as_ref().unwrap_or(&self.name)
    }

    fn describe(&self, has_placeholder: bool) -> SecretInfo {
        SecretInfo {
            secret_id: self.id.clone(),
            name: self.name.clone(),
            current_version: self.version,
            metadata: self.metadata.clone(),
            created_at: self.created,
            updated_at: self.updated,
            randomized_placeholder: self.random_name.is_some(),
            placeholder: has_placeholder
                .then(|| format!("{PLACEHOLDER_START}secrets.{}}}", self.name_in_rules())),
        }
    }

    /// Returns the files that store this secret: its record, and a file with the value, which supervisors read.
    fn files(&self, value: &Value) -> Outcome<Changes> {
        let is_valid =
            |text: &&str| (1..=MAX_VALUE_SIZE).contains(&text.len()) && HeaderValue::try_from(*text).is_ok();
        let value = value.as_str().filter(is_valid).ok_or_else(|| {
            Failure::invalid("a secret goes in a header, so it is one line of 1 byte to 16 KiB")
        })?;
        check_size_of("metadata", &self.metadata)?;
        Ok(Changes::from([
            (format!("secrets.{}", self.id), Some(value.to_owned())),
            (format!("secrets.{}.json", self.id), Some(json!(self).to_string())),
        ]))
    }
}

/// Finds one of the key's secrets by its id or its name.
fn find(call: &Call, name: &str) -> Outcome<Secret> {
    let mut all = table(&call.server.store, &call.key).all().into_iter();
    all.find(|secret| secret.id == name || secret.name == name)
        .ok_or_else(|| Failure::missing("secret", name))
}

/// Splits a header's value into text and references to secrets, one for each placeholder.
pub fn header_parts(call: &Call, mut text: &str) -> Outcome<Vec<HeaderPart>> {
    let all = if text.contains(PLACEHOLDER_START) {
        table(&call.server.store, &call.key).all()
    } else {
        Vec::new()
    };
    let mut parts = Vec::new();
    while let Some((before, rest)) = text.split_once(PLACEHOLDER_START)
        && let Some((inner, after)) = rest.split_once('}')
    {
        let name = inner
            .strip_prefix("secrets.")
            .ok_or_else(|| Failure::unsupported("any placeholder but ${e2b.secrets.NAME}"))?;
        let secret = all.iter().find(|secret| secret.name_in_rules() == name);
        let secret = secret.ok_or_else(|| {
            Failure::invalid(format!("a rule names the secret `{name}`, which this key does not have"))
        })?;
        parts.extend([
            HeaderPart::Text(before.to_owned()),
            HeaderPart::Secret { id: secret.id.clone(), name: secret.name.clone() },
        ]);
        if parts.len() > 8 {
            return Err(Failure::invalid("a header names over 4 secrets"));
        }
        text = after;
    }
    parts.push(HeaderPart::Text(text.to_owned()));
    Ok(parts)
}

pub async fn create(call: &Call) -> Outcome<Reply> {
    let SecretRequest { name, value, metadata, randomized_placeholder } = call.json()?;
    let is_valid = |name: &String| {
        (1..=128).contains(&name.len())
            && !name.contains(|letter: char| letter.is_control() || "{}".contains(letter))
    };
    let name = name
        .filter(is_valid)
        .ok_or_else(|| Failure::invalid("a secret needs a name of up to 128 bytes, with no brace in it"))?;
    let random_name = if randomized_placeholder == Some(true) { Some(ids::random(16)?) } else { None };
    let now = Time::now();
    let id = format!("sec_{}", ids::random(12)?);
    let secret = Secret {
        id,
        name,
        random_name,
        version: 1,
        metadata: metadata.unwrap_or_default(),
        created: now,
        updated: now,
    };
    let plan = || {
        let all = table(&call.server.store, &call.key).all();
        if all.iter().any(|existing| existing.name == secret.name) {
            return Err(Failure::conflict(format!("a secret called {} exists", secret.name)));
        }
        if all.len() >= call.key.quotas.secrets {
            return Err(Failure::over_quota("secrets", call.key.quotas.secrets, &call.key.name));
        }
        Ok((secret.files(&value)?, Reply::created(secret.describe(true))))
    };
    key_files::change(call, plan).await
}

pub async fn update(call: &Call, name: &str) -> Outcome<Reply> {
    let SecretRequest { name: None, value, metadata, randomized_placeholder: None } = call.json()? else {
        return Err(Failure::invalid("only a secret's value and metadata can change"));
    };
    let plan = || {
        let existing = find(call, name)?;
        let secret = Secret {
            version: existing.version + 1,
            updated: Time::now(),
            metadata: metadata.clone().unwrap_or(existing.metadata),
            ..existing
        };
        Ok((secret.files(&value)?, secret))
    };
    let secret = key_files::change(call, plan).await?;
    let reply = Reply::ok(secret.describe(true));
    key_files::refresh_users(&call.server, &call.key, &[secret.id]).await?;
    Ok(reply)
}

pub async fn destroy(call: &Call, name: &str) -> Outcome<Reply> {
    let plan = || {
        let id = find(call, name)?.id;
        let removals = Changes::from([(format!("secrets.{id}"), None), (format!("secrets.{id}.json"), None)]);
        Ok((removals, id))
    };
    let id = key_files::change(call, plan).await?;
    key_files::refresh_users(&call.server, &call.key, &[id]).await?;
    Ok(Reply::no_content())
}

pub fn detail(call: &Call, name: &str) -> Outcome<Reply> {
    let has_placeholder = call.query(&["includePlaceholder"])?.value("includePlaceholder")?.unwrap_or(true);
    Ok(Reply::ok(find(call, name)?.describe(has_placeholder)))
}

pub fn list(call: &Call) -> Outcome<Reply> {
    let items = table(&call.server.store, &call.key).all().into_iter().map(|secret| PageItem {
        created: secret.created,
        id: secret.id.clone(),
        value: secret,
    });
    Reply::page(&call.query(&["nextToken", "limit"])?, items.collect(), false, |secret| {
        Some(secret.describe(true))
    })
}
