//! `init` and `trust`.

use std::collections::BTreeSet;
use std::io::Write;

use gabion_base::{Context, Error, Result, text};
use gabion_engine::proposal::Proposal;
use gabion_engine::{PROJECT_FILE, ProjectFile};
use gabion_policy::Preset;

use super::current_directory;
use crate::{arguments, say};

const MANIFESTS: [(&str, Preset); 5] = [
    ("Cargo.toml", Preset::Cargo),
    ("package.json", Preset::Npm),
    ("pyproject.toml", Preset::Pip),
    ("requirements.txt", Preset::Pip),
    ("setup.py", Preset::Pip),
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

pub fn init() -> Result<()> {
    let (store, directory) = (super::store()?, current_directory()?);
    let path = directory.join(PROJECT_FILE);
    let found = MANIFESTS.iter().filter(|(manifest, _)| directory.join(manifest).exists());
    let mut presets: Vec<String> = found.map(|(_, preset)| format!("\"{}\"", preset.name())).collect();
    presets.dedup();
    let content = TEMPLATE.replace("PRESETS", &presets.join(", "));
    let written = std::fs::File::create_new(&path).and_then(|mut file| file.write_all(content.as_bytes()));
    written
        .cannot_on("write", &path)
        .map_err(|error| error.fix("edit the file that is there, or remove it first"))?;
    store.trust(&path, &content)?;
    let allowed =
        if presets.is_empty() { "no network".to_owned() } else { presets.join(", ").replace('"', "") };
    say::line(format!("wrote {PROJECT_FILE}, which allows {allowed}, and trusted it as it stands"));
    Ok(())
}

/// It is not trusted, since under a wildcard a sandbox chooses what it reaches.
pub fn propose(name: &str) -> Result<()> {
    let (store, path) = (super::store()?, current_directory()?.join(PROJECT_FILE));
    let log = super::log::find(&store, Some(name))?;
    let Proposal { allow, refused, deny, secrets, agents, host_ports, publish, is_cut } =
        Proposal::from_log(&store, &log.path)?;
    let items = |start: &str, values: &BTreeSet<String>| -> String {
        values
            .iter()
            .map(|value| format!("  {start}{},\n", serde_json::Value::from(value.as_str())))
            .collect()
    };
    let heading = if refused.is_empty() {
        ""
    } else {
        "  # It was refused these. Take the # from those that it should reach.\n"
    };
    let mut content = format!(
        "# What the sandbox {} reached. It counts after `gabion trust`, and again after each edit.\n\nallow = [\n{}{heading}{}]\n",
        log.name,
        items("", &allow),
        items("# ", &refused)
    );
    let host_ports = host_ports.iter().map(ToString::to_string).collect();
    for (key, values) in [
        ("deny", deny),
        ("agent", agents),
        ("secret", secrets),
        ("host-port", host_ports),
        ("publish", publish),
    ] {
        content.extend((!values.is_empty()).then(|| format!("{key} = [\n{}]\n", items("", &values))));
    }
    let counts = format!(
        "{} that it used, and {} that it lacked as comments",
        text::count(allow.len(), "rule"),
        refused.len()
    );
    let counts = counts + if is_cut { "; `gabion log` has the rest" } else { "" };
    if path.symlink_metadata().is_ok() {
        say::report(|out| out.write_all(content.as_bytes()))?;
        say::line(format!("{PROJECT_FILE} stays as it is; the proposal has {counts}"));
    } else {
        std::fs::File::create_new(&path)
            .and_then(|mut file| file.write_all(content.as_bytes()))
            .cannot_on("write", &path)?;
        say::lines([
            format!("wrote {PROJECT_FILE}, with {counts}"),
            "next: read it, then run: gabion trust".to_owned(),
        ]);
    }
    Ok(())
}

pub fn trust(arguments: &arguments::Trust) -> Result<()> {
    let store = super::store()?;
    let file = ProjectFile::find(&store, &current_directory()?)?;
    let file = file.ok_or_else(|| {
        Error::new(format!("this project has no {PROJECT_FILE}")).fix("write one with: gabion init")
    })?;
    let path = text::path(&file.path);
    if arguments.revoke {
        say::line(format!(
            "{path} {}",
            if store.distrust(&file.path)? { "is no longer trusted" } else { "was not trusted" }
        ));
        return Ok(());
    }
    store.trust(&file.path, &file.content)?;
    let effect = if file.widenings.is_empty() { "it widens nothing" } else { "it widens the policy with:" };
    say::lines(std::iter::once(format!("trusted {path} as it stands; {effect}")).chain(file.widenings));
    Ok(())
}
