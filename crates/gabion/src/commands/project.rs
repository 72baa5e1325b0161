//! `init` and `trust`: write and approve a project's `gabion.toml`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use gabion_base::{Context, Error, Result, text};
use gabion_engine::operation::find_log;
use gabion_engine::proposal::Proposal;
use gabion_engine::{PROJECT_FILE, ProjectFile};
use gabion_policy::Preset;

use super::current_directory;
use crate::{arguments, say};

/// The files by which `init` knows which package registries a project needs.
const MANIFESTS: [(&str, Preset); 13] = [
    ("Cargo.toml", Preset::Cargo),
    ("composer.json", Preset::Composer),
    ("environment.yml", Preset::Conda),
    ("go.mod", Preset::Go),
    ("build.gradle", Preset::Gradle),
    ("build.gradle.kts", Preset::Gradle),
    ("pom.xml", Preset::Maven),
    ("package.json", Preset::Npm),
    ("pyproject.toml", Preset::Pip),
    ("requirements.txt", Preset::Pip),
    ("setup.py", Preset::Pip),
    ("Gemfile", Preset::RubyGems),
    ("yarn.lock", Preset::Yarn),
];

const TEMPLATE: &str = r#"# What `gabion run` may do in this project. The keys are named like its flags.
# Anything that gives a sandbox more counts only after `gabion trust`, and again after each edit.

allow = [PRESETS]
# deny = ["telemetry.example.com"]
# secret = ["GH_TOKEN@api.github.com"]
# publish = [3000]
# host-port = [5432]

# hide = ["*.sqlite", "config/production.yml"]
# show = [".env.test"]
# mount = ["~/datasets:/data:ro"]
# env = ["RUST_LOG=debug"]
# workspace-mode = "review"

# memory = "4g"
# cpus = 2
# pids = 1024
# disk = "10g"
# timeout = "30m"
"#;

/// Writes a `gabion.toml` that allows the registries of the project's manifests, and trusts it.
pub fn init() -> Result<()> {
    let store = super::store()?;
    let directory = current_directory()?;
    let path = directory.join(PROJECT_FILE);
    let found = MANIFESTS.iter().filter(|(manifest, _)| directory.join(manifest).exists());
    let mut presets: Vec<String> = found.map(|(_, preset)| format!("\"{}\"", preset.name())).collect();
    presets.dedup();
    let content = TEMPLATE.replace("PRESETS", &presets.join(", "));
    write_new_file(&path, &content)
        .map_err(|error| error.fix("edit the file that is there, or remove it first"))?;
    store.trust(&path, &content)?;
    let allowed =
        if presets.is_empty() { "no network".to_owned() } else { presets.join(", ").replace('"', "") };
    say::line(format!("wrote {PROJECT_FILE}, which allows {allowed}, and trusted it as it stands"));
    Ok(())
}

fn write_new_file(path: &Path, content: &str) -> Result<()> {
    let mut file = std::fs::File::create_new(path).cannot_on("write", path)?;
    file.write_all(content.as_bytes()).cannot_on("write", path)
}

/// Proposes a `gabion.toml` from what a sandbox reached. The file is not trusted, since under a wildcard a sandbox chooses
/// what it reaches.
pub fn init_from_log(name: &str) -> Result<()> {
    let store = super::store()?;
    let path = current_directory()?.join(PROJECT_FILE);
    let log = find_log(&store, Some(name))?;
    let proposal = Proposal::from_log(&store, &log.path)?;
    let content = proposal_toml(&log.name, &proposal);
    let mut counts = format!(
        "{} that it used, and {} that it lacked as comments",
        text::count(proposal.allow.len(), "rule"),
        proposal.refused.len()
    );
    if proposal.is_cut {
        counts += "; `gabion log` has the rest";
    }
    if path.symlink_metadata().is_ok() {
        say::report(|out| out.write_all(content.as_bytes()))?;
        say::line(format!("{PROJECT_FILE} stays as it is; the proposal has {counts}"));
    } else {
        write_new_file(&path, &content)?;
        say::lines([
            format!("wrote {PROJECT_FILE}, with {counts}"),
            "next: read it, then run: gabion trust".to_owned(),
        ]);
    }
    Ok(())
}

fn proposal_toml(sandbox_name: &str, proposal: &Proposal) -> String {
    let Proposal { allow, refused, deny, secrets, agents, host_ports, publish, is_cut: _ } = proposal;
    let mut content = format!(
        "# What the sandbox {sandbox_name} reached. It counts after `gabion trust`, and again after each edit.\n\n"
    );
    content += "allow = [\n";
    content += &array_items("", allow);
    if !refused.is_empty() {
        content += "  # It was refused these. Take the # from those that it should reach.\n";
        content += &array_items("# ", refused);
    }
    content += "]\n";
    let host_ports = host_ports.iter().map(ToString::to_string).collect();
    for (key, values) in [
        ("deny", deny),
        ("agent", agents),
        ("secret", secrets),
        ("host-port", &host_ports),
        ("publish", publish),
    ] {
        if !values.is_empty() {
            content += &format!("{key} = [\n{}]\n", array_items("", values));
        }
    }
    content
}

/// Returns one line of a TOML array for each value, which is quoted as in JSON and has `prefix` before it.
fn array_items(prefix: &str, values: &BTreeSet<String>) -> String {
    values.iter().map(|value| format!("  {prefix}{},\n", serde_json::Value::from(value.as_str()))).collect()
}

pub fn trust(arguments: &arguments::Trust) -> Result<()> {
    let store = super::store()?;
    let Some(file) = ProjectFile::find(&store, &current_directory()?)? else {
        return Err(
            Error::new(format!("this project has no {PROJECT_FILE}")).fix("write one with: gabion init")
        );
    };
    let path = text::path(&file.path);
    if arguments.revoke {
        let was_trusted = store.distrust(&file.path)?;
        let outcome = if was_trusted { "is no longer trusted" } else { "was not trusted" };
        say::line(format!("{path} {outcome}"));
        return Ok(());
    }
    store.trust(&file.path, &file.content)?;
    let effect = if file.widenings.is_empty() { "it widens nothing" } else { "it widens the policy with:" };
    say::lines(std::iter::once(format!("trusted {path} as it stands; {effect}")).chain(file.widenings));
    Ok(())
}
