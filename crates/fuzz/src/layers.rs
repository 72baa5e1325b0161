//! Targets for reading and unpacking the layers of an image.

use std::io::{BufReader, Read};
use std::os::fd::OwnedFd;
use std::path::Component;
use std::sync::LazyLock;

use gabion_base::ids::IdMap;
use gabion_image::layer::{Archive, Kind, decompressed};
use gabion_image::{Images, Meter, Progress};
use gabion_store::{RootFilesystem, Stack, Store};
use tar::{EntryType, Header};

use crate::input::messages;
use crate::refusal::check_refusal;
use crate::scratch::{Scratch, describe_tree};

const MAX_SIZE: u64 = 1 << 20;
const BLOCK_SIZE: usize = 512;
/// Where a tar header has its checksum.
const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Reads the input as a tar archive, compressed or not. A header whose checksum is all `?` is given the right one.
pub fn archive(input: &[u8]) {
    let mut bytes = input.to_vec();
    for block in bytes.chunks_exact_mut(BLOCK_SIZE).filter(|block| block[CHECKSUM] == [b'?'; 8]) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    let Ok(plain) = decompressed(&bytes[..]) else { return };
    let mut archive = Archive::new(BufReader::new(plain.take(2 * MAX_SIZE)), MAX_SIZE);
    let mut total = 0;
    while let Some(Some(member)) = check_refusal(archive.next_member()) {
        let target = if let Kind::Link(target) = &member.kind { target } else { &member.path };
        let mut parts = member.path.components().chain(target.components());
        assert!(
            parts.all(|part| matches!(part, Component::Normal(_))) && member.mode <= 0o7777,
            "{member:?}"
        );
        total += std::io::copy(&mut archive, &mut std::io::sink()).unwrap_or(0);
        assert!(total <= MAX_SIZE);
    }
}

/// Makes a tar archive with an empty member for each line. A line has the member's type flag, its path and its link's target, with
/// spaces between them. A byte straight after the type flag chooses the mode.
fn pack(lines: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    for line in lines.split(|byte| *byte == b'\n') {
        let mut words = line.split(|byte| *byte == b' ');
        let (Some([kind, mode @ ..]), Some(path)) = (words.next(), words.next()) else { continue };
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::new(*kind));
        header.set_mode(mode.first().map_or(0o755, |mode| u32::from(*mode) << 4));
        header.set_size(0);
        let fields = header.as_old_mut();
        fill_field(&mut fields.name, path);
        fill_field(&mut fields.linkname, words.next().unwrap_or_default());
        header.set_cksum();
        archive.extend(header.as_bytes());
    }
    archive
}

/// Copies as much of `text` as fits.
fn fill_field(field: &mut [u8], text: &[u8]) {
    let length = field.len().min(text.len());
    field[..length].copy_from_slice(&text[..length]);
}

struct NoProgress;

impl Progress for NoProgress {
    fn note(&self, _: &str) {}

    fn meter(&self, _: &str, _: u64) -> Meter {
        Box::new(drop)
    }
}

/// Unpacks each message as a layer over those before it, and checks that this changes neither them nor anything else.
pub fn layers(input: &[u8]) {
    static STORE: LazyLock<Store> = LazyLock::new(|| Store::open().unwrap());
    let scratch = Scratch::new();
    let images = Images::open(&STORE, &NoProgress, MAX_SIZE).unwrap();
    let mut below: Vec<OwnedFd> = Vec::new();
    let mut finished = Vec::new();
    for (number, lines) in messages(input).take(4).enumerate() {
        let (path, root) = scratch.directory(&number.to_string());
        let lower =
            RootFilesystem::new(Stack::new(below.iter().rev().map(|layer| layer.try_clone().unwrap())));
        let unpacked = images.unpack_archive(&pack(lines)[..], &root, &lower, IdMap::Single);
        if check_refusal(unpacked).is_none() {
            break;
        }
        below.push(root);
        finished.push((describe_tree(&path), path));
    }
    for (before, path) in &finished {
        assert_eq!(*before, describe_tree(path));
    }
    scratch.check_that_nothing_escaped();
}
