//! The logins that Docker and Podman keep: in their files, or with a helper program.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use gabion_base::{Context, Error, Result, path_from_env, text};
use gabion_policy::image::Registry;
use serde_json::Value;

/// Docker keeps its own registry's login under this.
const HUB_KEY: &str = "https://index.docker.io/v1/";
/// In the place of a user's name.
const TOKEN_MARK: &str = "<token>";

#[derive(Clone)]
pub(super) struct Login {
    pub user: String,
    pub secret: String,
    pub is_refresh_token: bool,
    /// The file or the helper, for messages.
    pub source: String,
}

pub(super) fn docker_directory() -> Option<PathBuf> {
    let chosen = std::env::var_os("DOCKER_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(path_from_env("HOME")?.join(".docker")))
}

pub(super) fn find(registry: &Registry) -> Result<Option<Login>> {
    let files = [
        path_from_env("REGISTRY_AUTH_FILE"),
        docker_directory().map(|directory| directory.join("config.json")),
        path_from_env("XDG_RUNTIME_DIR").map(|directory| directory.join("containers/auth.json")),
    ];
    files
        .iter()
        .flatten()
        .filter(|path| path.exists())
        .find_map(|path| in_file(path, registry).transpose())
        .transpose()
}

fn in_file(path: &Path, registry: &Registry) -> Result<Option<Login>> {
    let content =
        gabion_policy::file::decode(&std::fs::read(path).cannot_on("read", path)?, &text::path(path))?;
    let settings: Value = serde_json::from_str(if content.trim().is_empty() { "{}" } else { &content })
        .map_err(|cause| {
            Error::new(format!("{}:{} is not valid JSON", text::path(path), cause.line()))
                .fix("correct it, or log in again")
        })?;
    let entry = |table: &str| {
        let is_its = |(key, _): &(&String, &Value)| {
            let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
            host.is_some_and(|host| Registry::parse(host).as_ref() == Ok(registry))
        };
        settings[table].as_object()?.iter().find(is_its).map(|(_, value)| value)
    };
    let helper =
        entry("credHelpers").unwrap_or(&settings["credsStore"]).as_str().filter(|name| !name.is_empty());
    if let Some(login) =
        helper.map(|name| from_helper(name, registry, entry("credHelpers").is_some())).transpose()?.flatten()
    {
        return Ok(Some(login));
    }
    let field =
        |name: &str| entry("auths")?[name].as_str().filter(|value| !value.is_empty()).map(str::to_owned);
    let joined = field("auth")
        .and_then(|joined| String::from_utf8(STANDARD_PAD_INDIFFERENT.decode(joined).ok()?).ok());
    let pair = joined
        .and_then(|joined| joined.split_once(':').map(|(user, secret)| (user.to_owned(), secret.to_owned())));
    let pair = field("identitytoken")
        .map(|token| (TOKEN_MARK.to_owned(), token))
        .or(pair)
        .or(field("username").zip(field("password")));
    Ok(pair.map(|(user, secret)| Login {
        is_refresh_token: user == TOKEN_MARK,
        user,
        secret,
        source: text::path(path),
    }))
}

/// A missing one matters only if it `is_for_this` registry, since a settings file often outlives Docker Desktop.
fn from_helper(name: &str, registry: &Registry, is_for_this: bool) -> Result<Option<Login>> {
    let (program, server) =
        (format!("docker-credential-{name}"), if registry.is_hub() { HUB_KEY } else { registry.server() });
    let source = text::escape(&program);
    // From the top, so that a relative part of `PATH` cannot be a project's.
    let started = Command::new(&program)
        .arg("get")
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn();
    let mut child = match started {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && !is_for_this => return Ok(None),
        started => started
            .cannot(&format!("run {source}"))
            .map_err(|error| error.fix("install it, or take it out of ~/.docker/config.json"))?,
    };
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let output = child.wait_with_output().cannot(&format!("run {source}"))?;
    if !output.status.success() {
        let words = String::from_utf8_lossy(&output.stdout);
        let failed = Error::new(format!(
            "{source} failed: {}",
            text::escape(words.lines().next().unwrap_or_default())
        ));
        return if words.contains("not found") {
            Ok(None)
        } else {
            Err(failed.fix(format!("log in to {registry} again")))
        };
    }
    let told: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let login = |(user, secret): (&str, &str)| Login {
        user: user.into(),
        secret: secret.into(),
        is_refresh_token: user == TOKEN_MARK,
        source,
    };
    Ok(told["Username"].as_str().zip(told["Secret"].as_str().filter(|secret| !secret.is_empty())).map(login))
}
