//! Carries out the instructions that change only an image's configuration, such as `ENV` and `CMD`.

use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text};
use gabion_policy::paths::normalize;
use gabion_policy::units::parse_duration;
use serde_json::{Map, Value, json};

use super::{Instruction, Keyword, Variables};
use crate::{Configuration, RunConfig};

/// How many ports one range in `EXPOSE` may have.
const MAX_PORTS_IN_RANGE: usize = 4096;
/// Any more of an image's volumes are ignored.
const MAX_VOLUMES: usize = 64;

impl RunConfig {
    /// Returns the command that runs a script in the image's shell.
    pub fn in_shell(&self, script: String) -> Vec<String> {
        let mut command = if self.shell.is_empty() {
            vec!["/bin/sh".to_owned(), "-c".to_owned()]
        } else {
            self.shell.clone()
        };
        command.push(script);
        command
    }

    /// Makes a path absolute, starting from the image's working directory.
    pub fn absolute(&self, path: &str) -> PathBuf {
        normalize(&Path::new("/").join(&self.working_dir).join(path))
    }

    /// Returns the absolute paths of the image's volumes.
    pub fn volumes(&self) -> Vec<PathBuf> {
        let Some(Value::Object(volumes)) = self.other.get("Volumes") else { return Vec::new() };
        volumes.keys().take(MAX_VOLUMES).map(|path| normalize(&Path::new("/").join(path))).collect()
    }

    /// Sets a variable of the image's environment.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let entry = format!("{name}={value}");
        match self.env.iter_mut().find(|existing| existing.split('=').next() == Some(name)) {
            Some(existing) => *existing = entry,
            None => self.env.push(entry),
        }
    }

    /// Adds entries to a field that is a JSON object, such as `Labels`.
    fn extend_object(&mut self, field: &str, entries: impl IntoIterator<Item = (String, Value)>) {
        let mut object = match self.other.remove(field) {
            Some(Value::Object(object)) => object,
            _ => Map::new(),
        };
        object.extend(entries);
        self.other.insert(field.to_owned(), object.into());
    }

    /// Adds to a set, such as `Volumes`, which the format writes as an object whose values are empty.
    fn extend_set(&mut self, field: &str, members: Vec<String>) {
        self.extend_object(field, members.into_iter().map(|member| (member, json!({}))));
    }

    /// Returns the command of a `CMD` or an `ENTRYPOINT`, which is a JSON list or a script for the shell.
    fn command_of(&self, instruction: &Instruction) -> Vec<String> {
        instruction.list().unwrap_or_else(|| self.in_shell(instruction.rest.clone()))
    }
}

impl Configuration {
    /// Changes the configuration as the instruction says. `ADD`, `ARG`, `COPY`, `FROM` and `RUN` change nothing here,
    /// and are left to the caller.
    pub fn apply_instruction(&mut self, instruction: &Instruction, variables: &Variables) -> Result<()> {
        let config = &mut self.config;
        let arguments = &instruction.rest;
        match instruction.keyword {
            Keyword::Cmd => config.cmd = config.command_of(instruction),
            Keyword::Entrypoint => config.entrypoint = config.command_of(instruction),
            Keyword::Env => {
                for (name, value) in assignments(arguments, variables)? {
                    config.set_variable(&name, &value);
                }
            }
            Keyword::Label => {
                let labels = assignments(arguments, variables)?;
                config.extend_object("Labels", labels.into_iter().map(|(name, value)| (name, value.into())));
            }
            Keyword::Expose => {
                let mut ports = Vec::new();
                for word in variables.word(arguments)?.split_whitespace() {
                    ports.extend(parse_ports(word)?);
                }
                config.extend_set("ExposedPorts", ports);
            }
            Keyword::Volume => {
                let paths = match instruction.list() {
                    Some(list) => list.iter().map(|word| variables.word(word)).collect::<Result<_>>()?,
                    None => variables.words(arguments)?,
                };
                config.extend_set("Volumes", paths);
            }
            Keyword::Healthcheck => {
                config.other.insert("Healthcheck".to_owned(), parse_health_check(instruction)?);
            }
            Keyword::Stopsignal => {
                config.other.insert("StopSignal".to_owned(), variables.word(arguments)?.into());
            }
            Keyword::Maintainer => {
                self.other.insert("author".to_owned(), arguments.clone().into());
            }
            Keyword::Onbuild => config.on_build.push(instruction.trigger().to_owned()),
            Keyword::Shell => {
                let Some(shell) = instruction.list().filter(|list| !list.is_empty()) else {
                    return Err(
                        Error::new("SHELL takes a JSON list").fix(r#"write it as SHELL ["/bin/bash", "-c"]"#)
                    );
                };
                config.shell = shell;
            }
            Keyword::User => config.user = variables.word(arguments)?,
            Keyword::Workdir => {
                config.working_dir =
                    config.absolute(&variables.word(arguments)?).to_string_lossy().into_owned();
            }
            Keyword::Add | Keyword::Arg | Keyword::Copy | Keyword::From | Keyword::Run => {}
        }
        Ok(())
    }
}

/// Parses and expands the arguments of `ENV` or `LABEL`: `NAME=VALUE...`, or the older `NAME VALUE`.
pub fn assignments(arguments: &str, variables: &Variables) -> Result<Vec<(String, String)>> {
    if let Some((name, value)) = arguments.split_once(char::is_whitespace)
        && !name.contains(['=', '"'])
    {
        return Ok(vec![(variables.word(name)?, variables.word(value.trim())?)]);
    }
    let mut assignments = Vec::new();
    for (name, value) in variables.pairs(arguments)? {
        match value {
            Some(value) if !name.is_empty() => assignments.push((name, value)),
            _ => {
                return Err(Error::new(format!("`{}` is not NAME=VALUE", text::escape(&name)))
                    .fix("put quotes around a value that has spaces"));
            }
        }
    }
    Ok(assignments)
}

/// Parses `PORT[-PORT][/PROTOCOL]`, and returns each port as `PORT/PROTOCOL`. Anything before a colon is ignored.
fn parse_ports(word: &str) -> Result<Vec<String>> {
    let (numbers, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let protocol = protocol.to_lowercase();
    let numbers = numbers.rsplit(':').next().unwrap_or_default();
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    if let Ok(first) = first.parse::<u16>()
        && let Ok(last) = last.parse::<u16>()
        && (1..=MAX_PORTS_IN_RANGE).contains(&(first..=last).len())
        && ["tcp", "udp", "sctp"].contains(&protocol.as_str())
    {
        return Ok((first..=last).map(|port| format!("{port}/{protocol}")).collect());
    }
    Err(Error::new(format!("`{}` is not a port", text::escape(word))).fix("write PORT[-PORT][/udp]"))
}

/// Returns a `HEALTHCHECK` as the configuration holds it, with its durations in nanoseconds.
fn parse_health_check(instruction: &Instruction) -> Result<Value> {
    let (kind, command) = instruction.rest.split_once(char::is_whitespace).unwrap_or((&instruction.rest, ""));
    let test = match (kind.to_uppercase().as_str(), serde_json::from_str::<Vec<String>>(command)) {
        ("NONE", _) if command.is_empty() => vec!["NONE".to_owned()],
        ("CMD", Ok(words)) => [vec!["CMD".to_owned()], words].concat(),
        ("CMD", _) if !command.is_empty() => vec!["CMD-SHELL".to_owned(), command.trim().to_owned()],
        _ => return Err(Error::new("HEALTHCHECK takes NONE, or CMD and a command")),
    };
    let mut check = json!({ "Test": test });
    for (flag, field) in [
        ("interval", "Interval"),
        ("timeout", "Timeout"),
        ("start-period", "StartPeriod"),
        ("start-interval", "StartInterval"),
    ] {
        if let Some(value) = instruction.flag(flag) {
            check[field] = u64::try_from(parse_duration(value)?.as_nanos()).unwrap_or(u64::MAX).into();
        }
    }
    if let Some(count) = instruction.flag("retries") {
        check["Retries"] = count.parse::<u32>().map_err(|_| Error::new("--retries is not a number"))?.into();
    }
    Ok(check)
}
