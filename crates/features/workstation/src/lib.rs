//! The workstation: an image with Chromium, JupyterLab and VS Code. What runs inside is in `inside/`, beside `src`.

mod services;
mod template;

pub use services::{Addresses, add_port, start_services};
pub use template::{IMAGE, check_prepared, prepare};

/// Where the image has its programs.
const PLACE: &str = "/opt/gabion/workstation";
