//! What the user is told of the walls that a command has met, after a failure or a trace.

use std::path::Path;

use gabion_base::text;
use gabion_policy::Key;
use gabion_policy::paths::below;
use gabion_view::HideReason;

use crate::hints::{Hint, TraceReport};

/// How many hints a summary has.
const MAX_HINTS: usize = 5;

/// Returns a line for each hint. `is_lasting` says that the flags would have to be given to a new sandbox.
pub fn hint_lines(hints: &[Hint], is_lasting: bool) -> Vec<String> {
    let verb = if is_lasting { "create the sandbox with" } else { "add" };
    let mut lines: Vec<String> = hints.iter().take(MAX_HINTS).map(|hint| hint_line(hint, verb)).collect();
    if hints.len() > MAX_HINTS {
        lines.push(format!(
            "and {} more; --trace lists all that a command looks for",
            hints.len() - MAX_HINTS
        ));
    }
    lines
}

fn hint_line(hint: &Hint, verb: &str) -> String {
    match advice(hint) {
        Some((purpose, flags)) => format!("{}; {purpose}, {verb}: {flags}", finding(hint)),
        None => finding(hint),
    }
}

/// Says what was in the way.
fn finding(hint: &Hint) -> String {
    match hint {
        Hint::Unshared { path, .. } => format!("{} is on the host, but not in the sandbox", text::path(path)),
        Hint::UnsharedSecret(path) => {
            format!("{} is not in the sandbox, and may hold a secret", text::path(path))
        }
        Hint::Socket(path) => {
            format!("{} is a socket of the host's, which no sandbox can reach", text::path(path))
        }
        Hint::Hidden { path, reason, .. } => {
            let because = match reason {
                HideReason::Secret => "it looks like a secret",
                HideReason::Requested => "a hide pattern matches it",
                HideReason::Unsearched => "it could not be searched for secrets",
                HideReason::Private => "it is Gabion's own",
            };
            format!("{} is hidden, because {because}", text::path(path))
        }
        Hint::ReadOnlyMount { path, .. } => format!("{} is mounted read-only", text::path(path)),
        Hint::Dependency { manifest, path, .. } => {
            format!("{manifest} depends on {}, which is outside the project", text::path(path))
        }
        Hint::Workspace { tool, root, .. } => {
            format!("the project is a part of the {tool} workspace at {}", text::path(root))
        }
        Hint::HostPort(port) => {
            format!("port {port} has a server on the host's loopback, but the sandbox has its own")
        }
        Hint::ForbiddenCall { call, .. } => format!("{call} is forbidden in this sandbox"),
        Hint::BrowserSandbox => {
            "a browser cannot make its own sandbox inside this one; start the browser with --no-sandbox"
                .to_owned()
        }
        Hint::NeedsRoot => "with the host's tools nothing can become root, so sudo does not work".to_owned(),
    }
}

/// Returns what the user can achieve, and the flags for it.
fn advice(hint: &Hint) -> Option<(&'static str, String)> {
    let word = |path: &Path| text::word(path.as_os_str().as_encoded_bytes());
    let setting = hint.setting().map(|(key, value)| flag(key, &value));
    match hint {
        Hint::Unshared { .. } | Hint::Dependency { .. } => Some(("to share it", setting?)),
        Hint::ReadOnlyMount { .. } => Some(("to allow writes that stay inside", setting?)),
        Hint::HostPort(_) => Some(("to reach the host's", setting?)),
        Hint::Hidden { path, is_showable: true, .. } => {
            Some(("to let the command read it", format!("--show {}", word(path))))
        }
        Hint::Workspace { root, directory, .. } => {
            Some(("to work in all of that", format!("--workspace {} -w {}", word(root), word(directory))))
        }
        Hint::ForbiddenCall { needs_microvm, needs_image, .. } => {
            let mut flags = Vec::new();
            if *needs_microvm {
                flags.push("--isolation microvm");
            }
            if *needs_image {
                flags.push("--image IMAGE");
            }
            Some(("to be root on a kernel of its own", flags.join(" ")))
        }
        Hint::NeedsRoot => Some(("to be root in an image", "--image IMAGE".to_owned())),
        Hint::Hidden { .. } | Hint::UnsharedSecret(_) | Hint::Socket(_) | Hint::BrowserSandbox => None,
    }
}

fn flag(key: Key, value: &str) -> String {
    format!("--{} {}", key.name(), text::word(value))
}

/// Returns the notice that follows a traced command. A flag that shows a secret or changes the project stays on its own
/// line, so that nobody copies it with the others.
pub fn trace_lines(trace: &TraceReport<'_>) -> Vec<String> {
    let mut findings = Vec::new();
    let mut settings = Vec::new();
    for hint in &trace.hints {
        match hint.setting() {
            Some(setting) => {
                findings.push(finding(hint));
                settings.push(setting);
            }
            None => findings.push(hint_line(hint, "add")),
        }
    }
    for blocked in trace.blocked {
        findings.push(format!("{} is blocked", blocked.destination));
        if let Some(setting) = blocked.remedy.as_deref().and_then(setting_of_flag)
            && !settings.contains(&setting)
        {
            settings.push(setting);
        }
    }
    let mut lines = vec![if findings.is_empty() {
        "trace: the command looked for nothing that only the host has".to_owned()
    } else {
        format!("trace: the command looked for {} that it did not get", text::count(findings.len(), "thing"))
    }];
    lines.extend(findings.iter().map(|finding| format!("  {finding}")));
    if trace.is_cut_short {
        lines
            .push("it looked for more paths than a trace keeps, so the later ones are not listed".to_owned());
    }
    if !settings.is_empty() {
        let flags: Vec<String> = settings.iter().map(|(key, value)| flag(*key, value)).collect();
        lines.push(
            "a program also looks for what it can do without, so take only what you mean to give".to_owned(),
        );
        lines.push(format!("as flags: {}", flags.join(" ")));
        lines.push("in gabion.toml:".to_owned());
        lines.extend(toml_lines(&settings, trace.home));
    }
    lines
}

/// Takes apart a flag with its value, as [`flag`] writes one.
fn setting_of_flag(flag: &str) -> Option<(Key, String)> {
    let (name, word) = flag.strip_prefix("--")?.split_once(' ')?;
    let value = match word.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        Some(quoted) => quoted.replace(r"'\''", "'"),
        None => word.to_owned(),
    };
    Some((Key::named(name).ok()?, value))
}

/// Returns a line for each key that `settings` has. All of them are lists.
fn toml_lines(settings: &[(Key, String)], home: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, key) in Key::ALL {
        let mut values = Vec::new();
        for (_, value) in settings.iter().filter(|(other, _)| *other == key) {
            values.push(match (key, below(Path::new(value), home)) {
                (Key::HostPort, _) => value.clone(),
                (Key::Mount, Some(rest)) => toml_string(&format!("~/{}", rest.display())),
                _ => toml_string(value),
            });
        }
        if !values.is_empty() {
            lines.push(format!("  {name} = [{}]", values.join(", ")));
        }
    }
    lines
}

fn toml_string(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
}
