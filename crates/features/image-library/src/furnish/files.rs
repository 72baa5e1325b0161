//! Collects the files of a layer in memory, and packs them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_base::ids::Ids;
use gabion_image::layer::{Kind, Member, Packer};
use gabion_image::{Images, Layer};

use super::{HOME, TIMESTAMP};

/// The entries of a layer and their contents, by relative path. A later entry replaces an earlier one at its path.
#[derive(Default)]
pub(super) struct LayerFiles(BTreeMap<PathBuf, (Member, Vec<u8>)>);

impl LayerFiles {
    fn add(&mut self, path: &Path, kind: Kind, mode: u32, owner: Ids, content: Vec<u8>) {
        let path = path.strip_prefix("/").unwrap_or(path).to_owned();
        let member = Member { kind, mode, modified: TIMESTAMP, ..Member::directory(path.clone(), owner) };
        self.0.insert(path, (member, content));
    }

    pub(super) fn add_directory(&mut self, path: impl AsRef<Path>, mode: u32) {
        self.add(path.as_ref(), Kind::Directory, mode, Ids::ROOT, Vec::new());
    }

    pub(super) fn add_file(&mut self, path: impl AsRef<Path>, mode: u32, content: impl Into<Vec<u8>>) {
        let content = content.into();
        self.add(path.as_ref(), Kind::File(content.len() as u64), mode, Ids::ROOT, content);
    }

    pub(super) fn add_link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        self.add(path.as_ref(), Kind::Symlink(target.into()), 0o777, Ids::ROOT, Vec::new());
    }

    pub(super) fn add_home(&mut self, owner: Ids) {
        self.add(Path::new(HOME), Kind::Directory, 0o755, owner, Vec::new());
    }

    /// Stores the entries as a layer, in the order of their paths.
    pub(super) fn pack(&self, images: &Images<'_>) -> Result<Layer> {
        images.make_layer(|out| {
            let mut packer = Packer::new(out, images.layer_limit);
            for (member, content) in self.0.values() {
                if matches!(member.kind, Kind::File(_)) {
                    packer.add(member, Some(&mut &content[..]))?;
                } else {
                    packer.add(member, None)?;
                }
            }
            packer.finish()
        })
    }
}
