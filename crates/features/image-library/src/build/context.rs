//! Opens a build's context, which is the directory that `COPY` and `ADD` read by default.

use std::path::Path;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Result, text, tree};
use gabion_image::dockerfile::{CopySource, Ignore};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_policy::WorkspaceMode;
use gabion_policy::paths::below;
use gabion_sandbox::config::Config;
use gabion_store::{RootFilesystem, Stack, Store};
use gabion_view::View;

use super::read_text;

/// Opens the workspace as a sandbox would see it, without its secrets, and without what `.dockerignore` leaves out.
pub(super) fn open(store: &Store, config: &mut Config, dockerfile: &Path) -> Result<CopySource> {
    config.settings.workspace_mode = Some(WorkspaceMode::ReadOnly);
    config.additions.searches_contents = true;
    let mounts = MountTable::read()?;
    let workspace = &config.workspace;
    let request = config.view_request("build", Identity::for_caller()?, store, &mounts);
    let view = View::of_system(&request).complete(&request)?;
    let withheld = view
        .masks
        .iter()
        .filter(|(_, mask)| mask.withholds())
        .filter_map(|(path, mask)| Some((below(path, workspace)?.to_owned(), mask.replacement())))
        .collect();
    // A failure to open the workspace is reported before a fault in the ignore file.
    let ignore = read_ignore_file(workspace, dockerfile);
    let root = RootFilesystem::new(Stack::new([tree::open_root(workspace).cannot_on("read", workspace)?]));
    Ok(CopySource { ignore: ignore?, withheld, ..CopySource::new(root, IdMap::Single) })
}

/// Reads the Dockerfile's own ignore file, or else that of the workspace.
fn read_ignore_file(workspace: &Path, dockerfile: &Path) -> Result<Ignore> {
    for path in [dockerfile.with_added_extension("dockerignore"), workspace.join(".dockerignore")] {
        if path.exists() {
            return Ignore::parse(&read_text(&path)?, &text::path(&path));
        }
    }
    Ok(Ignore::default())
}
