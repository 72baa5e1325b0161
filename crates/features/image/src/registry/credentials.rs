//! Finds the logins that Docker and Podman keep for registries: in their files, or with a helper program.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use gabion_base::{Context, Error, Result, path_from_env, text};
use gabion_policy::image::Registry;
use serde_json::Value;

/// Docker keeps the login for Docker Hub under this name.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// This stands in the place of a user's name when the secret is a refresh token.
const TOKEN_USER: &str = "<token>";

pub(super) struct Login {
    pub user: String,
    pub secret: String,
    pub is_refresh_token: bool,
    /// The file or the helper that the login came from, for messages.
    pub source: String,
}

impl Login {
    fn new(user: &str, secret: &str, source: String) -> Self {
        Self {
            user: user.to_owned(),
            secret: secret.to_owned(),
            is_refresh_token: user == TOKEN_USER,
            source,
        }
    }
}

/// Returns the directory of the user's Docker settings.
pub(super) fn docker_directory() -> Option<PathBuf> {
    match std::env::var_os("DOCKER_CONFIG") {
        Some(path) if !path.is_empty() => Some(path.into()),
        _ => Some(path_from_env("HOME")?.join(".docker")),
    }
}

/// Returns the login from the first settings file that has one for the registry.
pub(super) fn find_login(registry: &Registry) -> Result<Option<Login>> {
    let files = [
        path_from_env("REGISTRY_AUTH_FILE"),
        docker_directory().map(|directory| directory.join("config.json")),
        path_from_env("XDG_RUNTIME_DIR").map(|directory| directory.join("containers/auth.json")),
    ];
    for path in files.iter().flatten() {
        if path.exists()
            && let Some(login) = login_from_file(path, registry)?
        {
            return Ok(Some(login));
        }
    }
    Ok(None)
}

/// Asks the helper that the file names, if any, and then looks in the file itself.
fn login_from_file(path: &Path, registry: &Registry) -> Result<Option<Login>> {
    let settings = read_settings(path)?;
    let registry_helper = entry_for(&settings["credHelpers"], registry);
    let helper = registry_helper.unwrap_or(&settings["credsStore"]);
    if let Some(helper) = non_empty_text(helper)
        && let Some(login) = login_from_helper(helper, registry, registry_helper.is_some())?
    {
        return Ok(Some(login));
    }
    Ok(entry_for(&settings["auths"], registry).and_then(|entry| login_from_entry(entry, text::path(path))))
}

fn read_settings(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path).cannot_on("read", path)?;
    let content = gabion_policy::file::decode(&bytes, &text::path(path))?;
    serde_json::from_str(if content.trim().is_empty() { "{}" } else { &content }).map_err(|cause| {
        Error::new(format!("{}:{} is not valid JSON", text::path(path), cause.line()))
            .fix("correct it, or log in again")
    })
}

/// Looks a registry up in a table, whose keys may be hosts or whole URLs.
fn entry_for<'a>(table: &'a Value, registry: &Registry) -> Option<&'a Value> {
    let is_for_registry = |key: &str| {
        let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
        host.is_some_and(|host| Registry::parse(host).as_ref() == Ok(registry))
    };
    table.as_object()?.iter().find(|(key, _)| is_for_registry(key)).map(|(_, entry)| entry)
}

fn non_empty_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Reads an entry of `auths`, which has a token, or `USER:PASSWORD` in base64, or the two apart.
fn login_from_entry(entry: &Value, source: String) -> Option<Login> {
    if let Some(token) = non_empty_text(&entry["identitytoken"]) {
        return Some(Login::new(TOKEN_USER, token, source));
    }
    if let Some(encoded) = non_empty_text(&entry["auth"])
        && let Ok(decoded) = STANDARD_PAD_INDIFFERENT.decode(encoded)
        && let Ok(decoded) = String::from_utf8(decoded)
        && let Some((user, password)) = decoded.split_once(':')
    {
        return Some(Login::new(user, password, source));
    }
    Some(Login::new(non_empty_text(&entry["username"])?, non_empty_text(&entry["password"])?, source))
}

/// Runs `docker-credential-NAME get`.
///
/// A missing helper is an error only if it `is_for_this_registry`, and is not the default for all. That is because a
/// settings file often outlives Docker Desktop, whose helper it names.
fn login_from_helper(name: &str, registry: &Registry, is_for_this_registry: bool) -> Result<Option<Login>> {
    let program = format!("docker-credential-{name}");
    let source = text::escape(&program);
    // It runs in the root directory, so that a relative entry of `PATH` cannot lead into a project.
    let spawned = Command::new(&program)
        .arg("get")
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn();
    let mut child = match spawned {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && !is_for_this_registry => {
            return Ok(None);
        }
        spawned => spawned
            .cannot(&format!("run {source}"))
            .map_err(|error| error.fix("install it, or take it out of ~/.docker/config.json"))?,
    };
    if let Some(mut input) = child.stdin.take() {
        let server = if registry.is_hub() { DOCKER_HUB_KEY } else { registry.server() };
        let _ = input.write_all(server.as_bytes());
    }
    let output = child.wait_with_output().cannot(&format!("run {source}"))?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stdout);
        if message.contains("not found") {
            return Ok(None);
        }
        let first_line = text::escape(message.lines().next().unwrap_or_default());
        return Err(
            Error::new(format!("{source} failed: {first_line}")).fix(format!("log in to {registry} again"))
        );
    }
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if let Some(user) = answer["Username"].as_str()
        && let Some(secret) = non_empty_text(&answer["Secret"])
    {
        return Ok(Some(Login::new(user, secret, source)));
    }
    Ok(None)
}
