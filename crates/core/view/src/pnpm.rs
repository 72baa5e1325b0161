//! Tells pnpm where its store is.
//!
//! Unless a setting names the store, pnpm uses the one in the home directory only if it can link from the project to
//! there. Inside, those are two mounts. It would start an empty store in the project, and refuse the `node_modules` that
//! it has installed on the host.

use std::path::PathBuf;

use gabion_base::path_from_env;

use crate::dotfiles::read_scrubbed;
use crate::tools::path_in_home;
use crate::{Request, View};

/// Of all pnpm's settings, those in this file count least, so the project's own still win.
const SETTINGS_FILE: &str = ".config/pnpm/config.yaml";
const STORE_KEY: &str = "storeDir:";

/// Puts the store that pnpm uses on the host into its settings, if the project is one that pnpm could manage.
pub(crate) fn name_store(view: &mut View, request: &Request<'_>) {
    if !request.workspace.join("package.json").exists() {
        return;
    }
    let file = path_in_home(&view.home, SETTINGS_FILE);
    let on_host = read_scrubbed(&file).map(|scrubbed| scrubbed.content).unwrap_or_default();
    let on_host = String::from_utf8_lossy(&on_host);
    let setting = match on_host.lines().find(|line| line.starts_with(STORE_KEY)) {
        Some(line) => line.to_owned(),
        None => {
            let Some(store) = default_store(view, request) else { return };
            // In YAML's single quotes, only a quote is special.
            format!("{STORE_KEY} '{}'", store.to_string_lossy().replace('\'', "''"))
        }
    };
    let content = view.files.entry(file).or_default();
    if !String::from_utf8_lossy(content).lines().any(|line| line.starts_with(STORE_KEY)) {
        content.extend(format!("\n{setting}\n").bytes());
    }
}

/// Returns the store in the home directory, if on the host the project can be linked to it.
fn default_store(view: &View, request: &Request<'_>) -> Option<PathBuf> {
    let pnpm_home =
        path_from_env("PNPM_HOME").unwrap_or_else(|| path_in_home(&view.home, ".local/share/pnpm"));
    let mount_of_project = &request.mounts.holding(request.workspace)?.point;
    let is_linkable = request.mounts.holding(&pnpm_home)?.point == *mount_of_project;
    if is_linkable { Some(pnpm_home.join("store")) } else { None }
}
