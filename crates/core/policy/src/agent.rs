//! Agents' profiles, which say what a coding agent needs in a sandbox. `docs/guides/agents.md` describes the
//! keys.

use std::collections::BTreeMap;

use gabion_base::{Error, Result, text};
use serde::Deserialize;
use toml::{Table, Value};

use crate::binding::{Binding, is_variable_name};
use crate::built_in_agents::{BUILT_IN_AGENTS, BuiltInAgent};
use crate::network_rule::NetworkRule;
use crate::rule::Rule;

/// The value of `--agent` that stops Gabion from choosing a profile by the command's name.
pub const NONE: &str = "none";

/// The lists to which a user's profile adds. Any other list of the user's replaces the built-in one.
const ADDITIVE_LISTS: [&str; 7] = ["allow", "bring", "deny", "drop", "history", "keys", "pass"];
const SEE_THE_GUIDE: &str = "see docs/guides/agents.md for the keys of a profile";

/// What one agent needs in a sandbox: its hosts, credentials, variables and files.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    pub command: String,
    /// The command to suggest when the agent's program is missing.
    pub install: Option<String>,
    /// The hosts to which the agent's credentials go.
    pub hosts: Vec<String>,
    /// The variable that can name another server in place of `hosts`.
    pub base_url: Option<String>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    /// The host's variables that are passed on to the sandbox.
    pub pass: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Directories of the host, each with the variable that can give it another location.
    pub moved_by: BTreeMap<String, String>,
    /// The host's files and directories that the sandbox gets to see.
    pub bring: Vec<String>,
    /// The directories that last from one sandbox to the next.
    pub history: Vec<String>,
    pub files: BTreeMap<String, SettingsFile>,
    /// The kinds of API key that the agent accepts.
    pub keys: Vec<Credential>,
    pub login: Option<Login>,
}

/// A JSON or TOML file of the host's, of which the sandbox gets an edited copy.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SettingsFile {
    /// If set, the only top-level keys that are taken from the host's file.
    pub keep: Option<Vec<String>>,
    /// The top-level keys that are left out of the copy.
    pub drop: Vec<String>,
    /// A JSON pointer to where the file may name another server.
    pub base_url: Option<String>,
    pub set: Table,
}

/// How the agent is given a secret's placeholder.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Credential {
    pub variable: Option<String>,
    /// If set, the hosts to which this credential goes, in place of the profile's.
    pub hosts: Option<Vec<String>>,
    pub allow: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The values to set in the profile's files, by path.
    pub set: BTreeMap<String, Table>,
}

/// How the agent logs in, and where it keeps the result. The fields that name a part of `file` are JSON
/// pointers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Login {
    /// The arguments that make the agent log in.
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The settings files with which the agent is started for a login.
    pub set: BTreeMap<String, Table>,
    /// Where the agent leaves its tokens, below the home directory.
    pub file: String,
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub expires: Option<String>,
    /// The other values of the login that the agent needs, none of which is a secret.
    pub facts: BTreeMap<String, String>,
    /// If set, only the agent may hold and renew the login, which is therefore kept inside the sandbox.
    pub refresh: Option<Refresh>,
    /// The values that tell one account from another. Of a JSON Web Token, only the subject counts. If there
    /// are none, any new token may belong to another account.
    pub account: Vec<String>,
    /// The variable that gives the agent another directory for `file`, and for its locks on that.
    pub directory_variable: Option<String>,
    /// Makes `file` a link into a directory, for an agent that replaces it by a rename and has no
    /// `directory_variable`. Otherwise `file` is a mount.
    pub linked: bool,
    /// The prefixes of the URLs of the vendor's sign-in pages.
    pub pages: Vec<String>,
    /// The fixed ports on which the agent waits for the browser's callback.
    pub callback_ports: Vec<u16>,
    /// What else `file` needs, when it is made from a login that release 0.1.0 stored.
    pub carried_over: Table,
    #[serde(rename = "use")]
    pub credential: Credential,
}

impl Login {
    /// Whether the agent holds the real tokens inside the sandbox, and not placeholders.
    pub fn is_kept_inside(&self) -> bool {
        self.refresh.is_some()
    }
}

/// How an agent renews its login.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Refresh {
    /// Where the agent gets and renews its tokens.
    pub url: String,
    /// The agent's own OAuth client id. Gabion never sends it, and only recognizes the agent's sign-in pages
    /// by it.
    pub client_id: String,
}

impl Refresh {
    /// Returns the allow rule that lets the agent reach `url`.
    pub fn rule(&self) -> Result<String> {
        let origin: Vec<&str> = self.url.splitn(4, '/').take(3).collect();
        Ok(Binding::new("its login", &origin.join("/"))?.rule.to_string())
    }
}

/// Fails unless `name` is a valid name for a profile.
pub fn check_name(name: &str) -> Result<()> {
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= 64
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_valid {
        return Err(Error::new(format!("`{}` is not the name of an agent", text::escape(name)))
            .fix(format!("use {}, or the name of a profile of your own", built_in_names())));
    }
    Ok(())
}

fn built_in_names() -> String {
    BUILT_IN_AGENTS.map(|profile| profile.name).join(", ")
}

/// Returns the built-in profile that a profile builds on: the one that it `extends`, or else the one of its name.
fn find_built_in(name: &str, extends: Option<&Value>) -> Result<Option<&'static BuiltInAgent>> {
    let Some(extends) = extends else {
        return Ok(BUILT_IN_AGENTS.iter().find(|profile| profile.name == name));
    };
    match BUILT_IN_AGENTS.iter().find(|profile| Some(profile.name) == extends.as_str()) {
        Some(profile) => Ok(Some(profile)),
        None => {
            Err(Error::new("`extends` names no built-in profile")
                .fix(format!("use one of {}", built_in_names())))
        }
    }
}

impl Profile {
    /// Loads the profile called `name`. `user_text` is the user's own profile, which is laid over the
    /// built-in one. Returns `None` if there is neither.
    pub fn load(name: &str, user_text: Option<&str>) -> Result<Option<Self>> {
        let mut user_table = user_text.map(parse).transpose()?;
        let extends = match &mut user_table {
            Some(table) => table.remove("extends"),
            None => None,
        };
        let built_in = find_built_in(name, extends.as_ref())?;
        let built_in_table = built_in.map(|profile| parse(profile.text)).transpose()?;
        let table = match (built_in_table, user_table) {
            (Some(lower), Some(upper)) => merge_tables(lower, upper),
            (Some(table), None) | (None, Some(table)) => table,
            (None, None) => return Ok(None),
        };
        let mut profile: Self = table.try_into().map_err(|error| invalid_toml(&error))?;
        profile.name = name.to_owned();
        if profile.command.is_empty() {
            profile.command = name.to_owned();
        }
        profile.check_rules()?;
        profile.check_variables()?;
        profile.check_paths()?;
        Ok(Some(profile))
    }

    /// Returns the profile's keys, and then its login's credential.
    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.keys.iter().chain(self.login.iter().map(|login| &login.credential))
    }

    /// Returns the allow rules of the profile and of every credential, with rules for all of their hosts.
    pub fn all_rules(&self) -> Result<Vec<NetworkRule>> {
        let hosts =
            self.credentials().flat_map(|credential| credential.hosts.iter().flatten()).chain(&self.hosts);
        let allow = self.credentials().flat_map(|credential| &credential.allow).chain(&self.allow);
        rules_for(hosts, allow)
    }

    /// Whether the profile's rules allow only some of the requests to a secret's destination.
    pub fn restricts_requests_to(&self, binding: &Binding) -> bool {
        let mut rules = self.allow.iter().filter_map(|rule| NetworkRule::parse(rule).ok());
        rules.any(|rule| is_request_rule_for(&rule, &binding.rule))
    }

    fn check_rules(&self) -> Result<()> {
        self.all_rules()?;
        if let Some(refresh) = self.login.as_ref().and_then(|login| login.refresh.as_ref()) {
            refresh.rule().map_err(|error| error.at("login.refresh.url"))?;
        }
        for rule in &self.deny {
            NetworkRule::parse(rule)?;
        }
        Ok(())
    }

    fn check_variables(&self) -> Result<()> {
        let of_profile = self.pass.iter().chain(self.env.keys()).chain(&self.base_url);
        let of_credentials =
            self.credentials().flat_map(|credential| credential.variable.iter().chain(credential.env.keys()));
        let of_login = self.login.iter().flat_map(|login| &login.directory_variable);
        for name in of_profile.chain(of_credentials).chain(of_login) {
            if !is_variable_name(name) {
                return Err(
                    Error::new(format!("`{}` is not a variable name", text::escape(name))).fix(SEE_THE_GUIDE)
                );
            }
        }
        if self.keys.iter().any(|key| key.variable.is_none()) {
            return Err(Error::new("one of its keys has no `variable`").fix(SEE_THE_GUIDE));
        }
        Ok(())
    }

    /// Every path must be below the home directory, except that settings files and `bring` may also be absolute.
    fn check_paths(&self) -> Result<()> {
        let files = self.files.keys().chain(self.credentials().flat_map(|credential| credential.set.keys()));
        let not_absolute = files.chain(&self.bring).filter(|path| !is_plain_path_below(path, "/"));
        let of_login = self.login.iter().flat_map(|login| login.set.keys().chain([&login.file]));
        for path in not_absolute.chain(&self.history).chain(of_login) {
            if !is_plain_path_below(path, "~/") {
                let message = format!("`{}` is not a plain path that starts with ~/", text::escape(path));
                return Err(Error::new(message).fix(SEE_THE_GUIDE));
            }
        }
        Ok(())
    }
}

/// Parses the rules in `allow`, and adds a rule for each of the `hosts` whose requests those do not restrict.
pub fn rules_for<'a>(
    hosts: impl Iterator<Item = &'a String>,
    allow: impl Iterator<Item = &'a String>,
) -> Result<Vec<NetworkRule>> {
    let mut rules = allow.map(|rule| NetworkRule::parse(rule)).collect::<Result<Vec<_>>>()?;
    for host in hosts {
        let whole_host = Binding::new("its key", host)?.rule;
        if !rules.iter().any(|rule| is_request_rule_for(rule, &whole_host)) {
            rules.push(NetworkRule::Rule(whole_host));
        }
    }
    Ok(rules)
}

fn is_request_rule_for(rule: &NetworkRule, destination: &Rule) -> bool {
    matches!(rule, NetworkRule::Request(rule) if destination.overlaps(&rule.destination))
}

/// Whether `path` starts with `prefix`, and has no empty, `.` or `..` component after that.
fn is_plain_path_below(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.split('/').all(|part| !["", ".", ".."].contains(&part)))
}

fn parse(source: &str) -> Result<Table> {
    source.parse().map_err(|error: toml::de::Error| {
        let line = error.span().map_or(0, |span| text::line_at(source, span.start));
        invalid_toml(&error).at(format!("line {line}"))
    })
}

fn invalid_toml(error: &toml::de::Error) -> Error {
    Error::new(text::escape(error.message())).fix(SEE_THE_GUIDE)
}

/// Merges tables at every depth. Any other value of `upper` wins, unless it is one of the [`ADDITIVE_LISTS`].
fn merge_tables(mut lower: Table, upper: Table) -> Table {
    for (key, value) in upper {
        let value = match (lower.remove(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => Value::Table(merge_tables(below, above)),
            (Some(Value::Array(below)), Value::Array(above)) if ADDITIVE_LISTS.contains(&key.as_str()) => {
                Value::Array([above, below].concat())
            }
            (_, value) => value,
        };
        lower.insert(key, value);
    }
    lower
}
