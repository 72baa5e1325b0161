//! Fetches the values of a sandbox's secrets. They are never stored: only their sources are.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use gabion_base::channel::wait;
use gabion_base::{Context, Error, Result, text};
use gabion_net::Secret;
use gabion_policy::{Binding, Settings, Source, placeholder};
use gabion_store::Store;
use gabion_view::LinkResolver;
use rustix::event::PollFlags;

use crate::config::Config;
use crate::messages::CarriedSecrets;

const MAX_VALUE_SIZE: usize = 16 * 1024;
/// The time that a secret's command gets, which is long enough to unlock a password manager.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
/// A value that is shorter than this turns up in other texts by chance.
const MIN_DISTINCT_LENGTH: usize = 8;

impl Config {
    /// Returns the user's own bindings of secrets to hosts, and those of the agents.
    pub(crate) fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.settings.secrets.iter().chain(self.agents.iter().flat_map(|agent| agent.bindings()))
    }

    /// Fetches the secrets that `carried` lacks, and prepares what they and the agents add to the sandbox.
    pub fn resolve_secrets(self, store: &Store, carried: Option<&CarriedSecrets>) -> Result<Self> {
        self.fetch_secrets(carried)?.prepare_agents(store)
    }

    /// Does the part of [`Self::resolve_secrets`] that comes before the agents.
    pub fn fetch_secrets(mut self, carried: Option<&CarriedSecrets>) -> Result<Self> {
        let mut secrets: Vec<Secret> = Vec::new();
        for Binding { name, .. } in self.bindings() {
            if secrets.iter().all(|secret| secret.name != *name) {
                secrets.push(self.fetch_secret(name, carried)?);
            }
        }
        for Secret { name, value, .. } in &secrets {
            if value.len() < MIN_DISTINCT_LENGTH {
                self.notes.push(format!("{name} is so short that overwriting it in replies may garble them"));
            }
        }
        self.secrets = secrets;
        if carried.is_none() {
            self.notes.extend(self.unset_secrets_of_servers());
        }
        self.check_variables_and_flags()?;
        self.add_placeholders();
        self.hide_secret_files()?;
        Ok(self)
    }

    /// Like [`Self::resolve_secrets`], for a sandbox that runs no program and so gets no secret. The files that hold
    /// the secrets stay hidden.
    pub(crate) fn without_secrets(mut self, store: &Store) -> Result<Self> {
        self.settings.secrets.clear();
        for agent in &mut self.agents {
            *agent = agent.without_credential();
        }
        self.resolve_secrets(store, None)
    }

    pub fn secret(&self, name: &str) -> Option<&Secret> {
        self.secrets.iter().find(|secret| secret.name == name)
    }

    /// Takes a secret from an agent's login, from `carried`, or else from its source.
    fn fetch_secret(&self, name: &str, carried: Option<&CarriedSecrets>) -> Result<Secret> {
        let login = self.agents.iter().find_map(|agent| agent.held_login(name));
        let value = if let Some(login) = &login {
            login.token()?
        } else if let Some(value) = carried.and_then(|carried| carried.secret(name)) {
            value.to_owned()
        } else {
            self.read_source(name)?
        };
        Ok(Secret { name: name.to_owned(), placeholder: placeholder(name, &value), value, login })
    }

    /// Refuses a secret's value in a variable that the sandbox gets, or in a flag.
    fn check_variables_and_flags(&self) -> Result<()> {
        let mut values: Vec<OsString> = Vec::new();
        for variable in &self.settings.env {
            if let Some(value) = &variable.value {
                values.push(value.into());
            } else if self.secret(&variable.name).is_none() {
                values.extend(std::env::var_os(&variable.name));
            }
        }
        self.check_for_secrets("--env", values.iter())?;
        for (name, value) in &self.launch.flags {
            self.check_for_secrets(&format!("--{name}"), [value.into()].iter()).map_err(|error| {
                error
                    .fix("flags are stored, so take the secret from a variable, a file or a password manager")
            })?;
        }
        Ok(())
    }

    /// Refuses `texts` if one has a secret's value. The shell on the host expands `"$NAME"` before Gabion starts, which
    /// would hand the sandbox the value.
    pub(crate) fn check_for_secrets<'a>(
        &self,
        what: &str,
        texts: impl Iterator<Item = &'a OsString>,
    ) -> Result<()> {
        for text in texts {
            let found = self.secrets.iter().find(|secret| contains_secret(text.as_encoded_bytes(), secret));
            if let Some(Secret { name, .. }) = found {
                return Err(Error::new(format!("{what} has the value of the secret {name}")).fix(format!(
                    "let a shell inside expand it, as in: sh -c 'curl -H \"Authorization: Bearer ${name}\" ...'"
                )));
            }
        }
        Ok(())
    }

    /// Gives the sandbox the placeholder of each of the user's secrets, as a variable and through git's credential helper.
    fn add_placeholders(&mut self) {
        for binding in &self.settings.secrets {
            let Some(Secret { name, placeholder, .. }) =
                self.secrets.iter().find(|secret| secret.name == binding.name)
            else {
                continue;
            };
            self.additions.placeholders.push((name.clone(), placeholder.clone()));
            // The user name is one that GitHub wants, and that other servers ignore.
            let helper = format!(
                "!f() {{ test $1 != get || printf 'username=x-access-token\\npassword={placeholder}\\n'; }}; f"
            );
            for origin in origins_of(binding) {
                self.additions.git_settings.push((format!("credential.{origin}.helper"), helper.clone()));
            }
        }
    }

    /// Hides the files that secrets come from, and refuses settings that share one of them.
    fn hide_secret_files(&mut self) -> Result<()> {
        let of_servers = self.settings.mcp_servers.iter().flat_map(|server| &server.settings.secret_sources);
        for secret in self.settings.secret_sources.iter().chain(of_servers) {
            if let Source::File(path) = &secret.source
                && let Ok(real) = path.canonicalize()
            {
                self.additions.secret_files.push(real);
            }
        }
        for path in self.settings.mounts.iter().map(|mount| &mount.source).chain(&self.settings.show) {
            if path.canonicalize().is_ok_and(|real| self.additions.secret_files.contains(&real)) {
                return Err(Error::new(format!(
                    "{} holds a secret, so it cannot be shared",
                    text::path(path)
                ))
                .fix("leave out that --show or --mount"));
            }
        }
        Ok(())
    }

    /// Returns a note for each variable that a granted MCP server needs and that is not set. The server starts later,
    /// when nobody may be there to see it fail.
    fn unset_secrets_of_servers(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for server in self.settings.granted_servers() {
            for secret in &server.settings.secrets {
                if let Source::Variable(variable) = source_of(&server.settings, &secret.name)
                    && std::env::var_os(&variable).is_none()
                {
                    notes.push(format!(
                        "{variable} is not set, so the MCP server {} will not start",
                        server.name
                    ));
                }
            }
        }
        notes.dedup();
        notes
    }

    /// Reads a secret's value from its variable, file or command.
    fn read_source(&self, name: &str) -> Result<String> {
        let bytes = match source_of(&self.settings, name) {
            Source::Variable(variable) => match std::env::var_os(&variable) {
                Some(value) => Ok(value.into_encoded_bytes()),
                // This returns early, because the error must not get the name put in front of it.
                None if looks_like_a_value(&variable) => {
                    return Err(Error::new(
                        "a secret's variable is not set, and its name looks like the secret itself",
                    )
                    .fix("give the variable's name with no `$`, and never the value"));
                }
                None => Err(Error::new(format!("{variable} is not set")).fix(format!(
                    "export it, or say where it is: --secret-from {name}=file:PATH or {name}=cmd:COMMAND"
                ))),
            },
            Source::File(path) => self
                .read_secret_file(&path)
                .cannot_on("read", &path)
                .map_err(|error| error.fix("name a file that holds only the secret")),
            Source::Command(command) => run_secret_command(&command, &self.home),
        };
        bytes.and_then(|bytes| parse_value(&bytes)).map_err(|error| error.at(format!("the secret {name}")))
    }

    fn read_secret_file(&self, path: &Path) -> std::io::Result<Vec<u8>> {
        let links = LinkResolver::of(&self.workspace, &self.home);
        // A pipe such as `/dev/fd/63` has no path to resolve to.
        let real = if path.starts_with("/dev") { path.to_owned() } else { links.resolve(path)?.path };
        let mut bytes = Vec::new();
        std::fs::File::open(real)?.take(MAX_VALUE_SIZE as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Returns each `SCHEME://HOST` under which git may ask for the secret of `binding`.
fn origins_of(binding: &Binding) -> Vec<String> {
    let mut hosts = vec![binding.host.with_port(binding.port)];
    if binding.host.is_loopback() {
        hosts.push(format!("localhost:{}", binding.port));
    }
    let mut origins = Vec::new();
    for host in hosts {
        origins.push(format!("https://{host}"));
        if binding.is_plain || binding.host.is_loopback() {
            origins.push(format!("http://{host}"));
        }
    }
    origins
}

/// Returns whether a variable's name may be a secret's value. The shell makes that of `--secret $NAME@HOST`, and an
/// error must not repeat it.
fn looks_like_a_value(name: &str) -> bool {
    let is_value_of_variable =
        name.len() >= MIN_DISTINCT_LENGTH && std::env::vars_os().any(|(_, value)| value == name);
    let is_mixed =
        name.contains(|c: char| c.is_ascii_lowercase()) && name.contains(|c: char| c.is_ascii_digit());
    is_value_of_variable || (name.len() >= 20 && is_mixed)
}

/// Returns where a secret comes from, which is by default the variable of its name.
fn source_of(settings: &Settings, name: &str) -> Source {
    match settings.secret_sources.iter().rfind(|secret| secret.name == name) {
        Some(secret) => secret.source.clone(),
        None => Source::Variable(name.to_owned()),
    }
}

/// Returns whether `bytes` have the value of a secret that is too long to be there by chance.
pub fn contains_secret(bytes: &[u8], secret: &Secret) -> bool {
    secret.value.len() >= MIN_DISTINCT_LENGTH
        && bytes.windows(secret.value.len()).any(|window| window == secret.value.as_bytes())
}

/// Checks that `bytes` are one line of text, and returns it trimmed.
fn parse_value(bytes: &[u8]) -> Result<String> {
    let invalid = |problem: &str| {
        Error::new(format!("its value {problem}"))
            .fix("give one line with only the secret on it; `| head -1` takes a command's first")
    };
    if bytes.len() > MAX_VALUE_SIZE {
        return Err(invalid("is over 16 KiB"));
    }
    let Ok(text) = std::str::from_utf8(bytes) else { return Err(invalid("is not text")) };
    let value = text.trim_start_matches('\u{feff}').trim();
    if value.is_empty() {
        return Err(Error::new("its value is empty").fix("check its variable, file or command"));
    }
    if value.contains(['\n', '\r']) {
        return Err(invalid("has several lines"));
    }
    if value.contains(char::is_control) {
        return Err(invalid("is not text"));
    }
    Ok(value.to_owned())
}

/// Runs a secret's command, and returns its output. The command runs in the home directory, where no sandbox has
/// written, and it may ask at the terminal.
fn run_secret_command(command: &str, home: &Path) -> Result<Vec<u8>> {
    let shown = format!("`{}`", text::escape(command));
    let began = Instant::now();
    let input =
        if rustix::termios::isatty(rustix::stdio::stdin()) { Stdio::inherit() } else { Stdio::null() };
    gabion_jail::sys::restore_default_action(nix::libc::SIGCHLD);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).current_dir(if home.is_dir() { home } else { Path::new("/") });
    let mut child = shell.stdin(input).stdout(Stdio::piped()).spawn().cannot(&format!("run {shown}"))?;
    let (status, bytes) = collect_output(&mut child, &shown, began)?;
    let problem = match status {
        Some(status) if !status.success() => format!("{shown} failed ({status})"),
        None if bytes.len() <= MAX_VALUE_SIZE => format!("{shown} took over 2 minutes"),
        // Output that is too long is refused when it is parsed.
        _ => return Ok(bytes),
    };
    Err(Error::new(problem).fix("check that it prints the secret when you run it in your home directory"))
}

/// Reads a command's output until the command ends. The status is `None` if it was killed for taking too long or
/// writing too much.
///
/// This does not wait for the end of the pipe, which an agent that the command starts, such as gpg's, may keep open.
fn collect_output(child: &mut Child, shown: &str, began: Instant) -> Result<(Option<ExitStatus>, Vec<u8>)> {
    let mut output = child.stdout.take();
    let mut bytes = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        let status = child.try_wait().cannot(&format!("wait for {shown}"))?;
        let timeout = Duration::from_millis(if status.is_some() { 0 } else { 2 });
        let [ready] = wait([output.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::IN))], Some(timeout))
            .cannot("wait")?;
        if let Some(pipe) = &mut output
            && !ready.is_empty()
        {
            match pipe.read(&mut buffer) {
                Ok(0) | Err(_) => output = None,
                Ok(length) => bytes.extend(&buffer[..length]),
            }
        } else if status.is_some() {
            return Ok((status, bytes));
        }
        if bytes.len() > MAX_VALUE_SIZE || began.elapsed() > COMMAND_TIMEOUT {
            if child.kill().is_ok() {
                let _ = child.wait();
            }
            return Ok((None, bytes));
        }
    }
}
