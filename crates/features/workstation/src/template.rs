//! Builds the workstation's image from packages.

use gabion_base::{Error, Result, Time};
use gabion_image::{Image, Images, Progress};
use gabion_policy::Key;
use gabion_policy::image::Reference;
use gabion_store::Store;

use super::PROGRAM_DIRECTORY;
use gabion_image_library::build::{Build, Watcher, build};
use gabion_sandbox::config::{Extensions, SandboxOptions};

pub const IMAGE: &str = "workstation";
/// This image is Debian, with the Node that the editor needs.
const DEFAULT_BASE_IMAGE: &str = "node:24-bookworm-slim";
const PRESETS: [&str; 3] = ["@apt", "@npm", "@pip"];
const SECONDS_IN_A_DAY: u64 = 24 * 60 * 60;

/// Pairs the name of each file in `inside/` with its content.
macro_rules! programs {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../inside/", $name)))),*] };
}

/// Returns `inside/Dockerfile`, followed by a `COPY` that has the programs as here-documents.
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
    format!(
        "{}COPY --chmod=755 {sources}{PROGRAM_DIRECTORY}/\n{contents}",
        include_str!("../inside/Dockerfile")
    )
}

/// Builds the workstation on the image that the flags name. The steps can reach the user's own package mirrors.
pub fn prepare(
    store: &Store,
    extensions: &'static dyn Extensions,
    flags: Vec<(Key, String)>,
    watcher: &impl Watcher,
) -> Result<Image> {
    let (image_flags, mut flags): (Vec<_>, Vec<_>) =
        flags.into_iter().partition(|(key, _)| *key == Key::Image);
    let base_image = Reference::parse(image_flags.last().map_or(DEFAULT_BASE_IMAGE, |(_, name)| name))?;
    flags.extend(PRESETS.map(|preset| (Key::Allow, preset.to_owned())));
    let day = Time::now().since(Time(0)).as_secs() / SECONDS_IN_A_DAY;
    let request = Build {
        // No project's settings have a say in an image that all projects share.
        selection: SandboxOptions {
            workspace: Some(store.path().to_owned()),
            flags,
            ..SandboxOptions::default()
        },
        file: Some(IMAGE.into()),
        text: Some(dockerfile()),
        names: vec![Reference::parse(IMAGE)?],
        arguments: vec![("BASE".to_owned(), base_image.to_string()), ("DAY".to_owned(), day.to_string())],
        target: None,
        uses_cache: true,
        cache_name: String::new(),
        pulls: false,
    };
    build(store, extensions, &request, watcher)
}

/// Fails unless the workstation has been built. Without this check, a start would pull whatever a registry has under
/// its name.
pub fn check_prepared(store: &Store, progress: &dyn Progress) -> Result<()> {
    let images = Images::open(store, progress, 0)?;
    if images.find(&Reference::parse(IMAGE)?)?.is_none() {
        return Err(Error::new("the workstation has not been built").fix("run: gabion prepare workstation"));
    }
    Ok(())
}
