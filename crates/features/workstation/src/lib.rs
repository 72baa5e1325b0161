//! Builds and starts the workstation, which is an image with Chromium, JupyterLab and VS Code.
//!
//! The programs that run in its sandbox are in `inside/`, beside `src/`.

mod services;
mod template;

pub use services::{Addresses, add_port, start_services};
pub use template::{IMAGE, check_prepared, prepare};

/// The directory in the image that holds the programs of `inside/`.
const PROGRAM_DIRECTORY: &str = "/opt/gabion/workstation";
