//! Builds the workstation's image from packages.

use gabion_base::{Error, Result, Time};
use gabion_image::{Image, Images, Progress};
use gabion_policy::Key;
use gabion_policy::image::Reference;
use gabion_store::Store;

use super::PLACE;
use gabion_image_library::build::{Build, Watcher, build};
use gabion_sandbox::config::{Extensions, SandboxOptions};

pub const IMAGE: &str = "workstation";
/// Debian, with the Node that the editor needs.
const USUAL_BASE: &str = "node:24-bookworm-slim";
const PRESETS: [&str; 3] = ["@apt", "@npm", "@pip"];
const SECONDS_IN_A_DAY: u64 = 24 * 60 * 60;

macro_rules! programs {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../inside/", $name)))),*] };
}

fn dockerfile() -> String {
    let programs = programs![
        "actions.mjs",
        "browser.mjs",
        "chromium.mjs",
        "door.mjs",
        "editor.mjs",
        "jupyter.mjs",
        "page.js",
        "service.mjs",
        "start.mjs",
        "state.mjs",
        "tab.mjs",
        "trust.mjs"
    ];
    let sources = programs.map(|(name, _)| format!("<<'{name}' ")).concat();
    let contents = programs.map(|(name, content)| format!("{content}{name}\n")).concat();
    format!("{}COPY --chmod=755 {sources}{PLACE}/\n{contents}", include_str!("../inside/Dockerfile"))
}

/// On the image that the flags name. Its steps reach the user's own package mirrors.
pub fn prepare(
    store: &Store,
    extensions: &'static dyn Extensions,
    flags: Vec<(Key, String)>,
    watcher: &impl Watcher,
) -> Result<Image> {
    let (base, mut flags): (Vec<_>, Vec<_>) = flags.into_iter().partition(|(key, _)| *key == Key::Image);
    let base = Reference::parse(base.last().map_or(USUAL_BASE, |(_, name)| name))?;
    flags.extend(PRESETS.map(|preset| (Key::Allow, preset.to_owned())));
    let day = Time::now().since(Time(0)).as_secs() / SECONDS_IN_A_DAY;
    let asked = Build {
        // No project's settings have a say in an image that all projects share.
        selection: SandboxOptions {
            workspace: Some(store.path().to_owned()),
            flags,
            ..SandboxOptions::default()
        },
        file: Some(IMAGE.into()),
        text: Some(dockerfile()),
        names: vec![Reference::parse(IMAGE)?],
        arguments: vec![("BASE".to_owned(), base.to_string()), ("DAY".to_owned(), day.to_string())],
        target: None,
        uses_cache: true,
        cache_name: String::new(),
        pulls: false,
    };
    build(store, extensions, &asked, watcher)
}

/// Without this, whatever a registry has under that name would be pulled.
pub fn check_prepared(store: &Store, progress: &dyn Progress) -> Result<()> {
    let missing = || Error::new("the workstation has not been built").fix("run: gabion prepare workstation");
    Images::open(store, progress, 0)?.find(&Reference::parse(IMAGE)?)?.map(drop).ok_or_else(missing)
}
