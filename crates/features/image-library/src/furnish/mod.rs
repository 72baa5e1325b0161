//! Gives an image what programs written for E2B expect: the account `user`, its home and a `sudo`.
//!
//! The files are written straight into one more layer, so nothing in the image is run.

mod files;
mod host;
mod image;

use std::path::Path;

use gabion_base::{Result, Time};
use gabion_image::{Configuration, Image};
use gabion_policy::image::Reference;
use gabion_sandbox::config::{SERVED_HOME, SUDO};
use gabion_view::DEFAULT_PATH;

use crate::library::Library;
use files::LayerFiles;

pub const USER: &str = "user";
pub const HOME: &str = SERVED_HOME;
/// Gabion's `sudo` is outside `/usr`, because the host's set-id programs there must not work.
const SUDO_PATH: &str = "/opt/gabion/bin/sudo";
/// The time of the layer and its files. It is fixed, so that the same host or image always gives the same layer.
const TIMESTAMP: Time = Time(1_700_000_000_000_000_000);

impl Library<'_> {
    /// Adds the layer to the image `from`, and stores the result as `name`. Without `from`, the result is an image that
    /// lies over the host's `/usr`.
    pub fn furnish(&self, from: Option<Image>, name: &Reference) -> Result<Image> {
        let mut files = LayerFiles::default();
        let (mut configuration, mut layers) = match from {
            Some(Image { configuration, layers, .. }) => {
                image::add_missing_files(&mut files, &self.open_filesystem(&layers)?);
                (configuration, layers)
            }
            None => {
                host::add_system_files(&mut files);
                (host_tools_configuration(), Vec::new())
            }
        };
        files.add_file(SUDO_PATH, 0o4755, SUDO);
        files.add_link("usr/local/bin/sudo", SUDO_PATH);
        layers.push(files.pack(&self.images)?);
        configuration.note("gabion serve", true, TIMESTAMP);
        configuration.config.user = USER.to_owned();
        configuration.config.working_dir = HOME.to_owned();
        configuration.config.on_build.clear();
        self.keep(self.images.assemble(configuration, &layers)?, std::slice::from_ref(name))
    }

    /// Returns whether the image has a file at `path`.
    pub fn has(&self, image: &Image, path: &str) -> Result<bool> {
        Ok(self.open_filesystem(&image.layers)?.has(Path::new(path)))
    }
}

fn host_tools_configuration() -> Configuration {
    let mut configuration = Configuration::empty();
    let config = &mut configuration.config;
    config.set_variable("PATH", &format!("/opt/gabion/bin:{DEFAULT_PATH}:{HOME}/.local/bin"));
    config.set_variable("LANG", "C.UTF-8");
    // The system packages that pip would protect are the sandbox's own copy.
    config.set_variable("PIP_BREAK_SYSTEM_PACKAGES", "1");
    configuration
}
