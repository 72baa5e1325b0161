//! Small images made by hand, and a stand-in registry on loopback that can misbehave.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::network::read_head;
use super::{GABION, Outcome, PROBE, World, is_root, output};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A tar archive, with names exactly as they are given.
#[derive(Default)]
pub struct Tar(Vec<u8>);

impl Tar {
    pub fn entry(
        mut self,
        kind: EntryType,
        name: &str,
        (mode, owner): (u32, u64),
        link: &str,
        content: &[u8],
    ) -> Self {
        let mut builder = tar::Builder::new(&mut self.0);
        let long = [("path", name), ("linkpath", link)].into_iter().filter(|(_, text)| text.len() > 99);
        builder.append_pax_extensions(long.map(|(key, text)| (key, text.as_bytes()))).unwrap();
        let mut header = Header::new_ustar();
        let fields = header.as_old_mut();
        for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, link)] {
            field[..text.len().min(99)].copy_from_slice(&text.as_bytes()[..text.len().min(99)]);
        }
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(1_000_000_000);
        header.set_cksum();
        builder.append(&header, content).unwrap();
        // Dropping it would end the archive.
        std::mem::forget(builder);
        self
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, (0o644, 0), "", content.as_ref())
    }

    pub fn directory(self, name: &str, mode: u32, owner: u64) -> Self {
        self.entry(EntryType::Directory, name, (mode, owner), "", b"")
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, (0o777, 0), target, b"")
    }

    pub fn link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, (0o644, 0), target, b"")
    }

    /// For the entry that comes next.
    pub fn attribute(mut self, name: &str, value: &[u8]) -> Self {
        let mut builder = tar::Builder::new(&mut self.0);
        builder.append_pax_extensions([(format!("SCHILY.xattr.{name}").as_str(), value)]).unwrap();
        std::mem::forget(builder);
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }
}

/// BusyBox and the probe, with the users `alice` (1000) and `bob` (2000).
pub static SYSTEM: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let program = |tar: Tar, name: &str, mode, path: &std::path::Path| {
        tar.entry(EntryType::Regular, name, (mode, 0), "", &std::fs::read(path).unwrap())
    };
    let tar =
        Tar::default().directory("usr/bin", 0o755, 0).symlink("bin", "usr/bin").directory("tmp", 0o1777, 0);
    let tar = program(
        program(tar, "usr/bin/busybox", 0o755, "/bin/busybox".as_ref()),
        "usr/bin/probe",
        0o755,
        &PROBE,
    );
    let applets = output(std::process::Command::new("/bin/busybox").arg("--list")).ok();
    let tar = applets
        .lines()
        .filter(|name| *name != "busybox")
        .fold(tar, |tar, name| tar.symlink(&format!("usr/bin/{name}"), "busybox"));
    tar.file("etc/passwd", "root:x:0:0::/root:/bin/sh\nalice:x:1000:1000::/home/alice:/bin/sh\nbob:x:2000:2000::/home/bob:/bin/sh\n")
        .file("etc/group", "root:x:0:\nstaff:x:50:alice\nalice:x:1000:\nbob:x:2000:\n")
        .directory("root", 0o700, 0)
        .directory("home/alice", 0o700, 1000)
        .directory("home/bob", 0o700, 2000)
        .bytes()
});

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", gabion_base::digest(bytes))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).and_then(|()| packer.finish()).unwrap()
}

/// Blobs by their digests.
#[derive(Clone, Default)]
pub struct Blobs(pub BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns its descriptor.
    pub fn add(&mut self, kind: &str, bytes: Vec<u8>) -> Value {
        let descriptor = json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(&bytes), "size": bytes.len() });
        self.0.insert(digest(&bytes), bytes);
        descriptor
    }

    /// Every second layer is in zstd. Returns the manifest's descriptor.
    pub fn image(&mut self, architecture: &str, config: Value, layers: &[Vec<u8>]) -> Value {
        let rootfs = json!({ "type": "layers", "diff_ids": layers.iter().map(|layer| digest(layer)).collect::<Vec<_>>() });
        let config =
            json!({ "architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs });
        let config = self.add("config.v1+json", config.to_string().into());
        let pack = |(index, layer): (usize, &Vec<u8>)| match index % 2 {
            0 => self.add("layer.v1.tar+gzip", gzip(layer)),
            _ => self.add("layer.v1.tar+zstd", zstd::encode_all(&layer[..], 1).unwrap()),
        };
        let layers: Vec<Value> = layers.iter().enumerate().map(pack).collect();
        let manifest = json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": config, "layers": layers });
        let mut descriptor = self.add("manifest.v1+json", manifest.to_string().into());
        descriptor["platform"] = json!({ "os": "linux", "architecture": architecture });
        descriptor
    }
}

impl World {
    /// A world that has [`SYSTEM`] as the image `base`.
    pub fn with_image() -> Self {
        let world = Self::new();
        world.write("~/base.tar", &*SYSTEM);
        world.gabion("image import ../base.tar -t base").ok();
        world
    }

    /// An OCI layout at `~/NAME`, of these layers over [`SYSTEM`].
    pub fn write_layout(&self, name: &str, config: Value, layers: &[Vec<u8>]) {
        let mut blobs = Blobs::default();
        let mut manifest =
            blobs.image(ARCHITECTURE, config, &[std::slice::from_ref(&*SYSTEM), layers].concat());
        manifest["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
        blobs.0.iter().for_each(|(digest, bytes)| {
            self.write(&format!("~/{name}/blobs/{}", digest.replace(':', "/")), bytes)
        });
        self.write(
            &format!("~/{name}/index.json"),
            json!({ "schemaVersion": 2, "manifests": [manifest] }).to_string(),
        );
        self.write(&format!("~/{name}/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
    }

    pub fn import_layers(&self, name: &str, config: Value, layers: &[Vec<u8>]) -> Outcome {
        self.write_layout(name, config, layers);
        self.gabion(&format!("image import ../{name} -t {name}"))
    }

    /// The names on a shelf of the images.
    pub fn shelf(&self, shelf: &str) -> Vec<String> {
        let entries = self.state.join("images").join(shelf).read_dir().into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// A script on the host, for a user who has no subordinate ids. The world must have no state yet.
    pub fn with_one_id(&self, script: &str) -> Outcome {
        let become_other = match is_root() {
            true => format!(
                "cp {} ~/gabion; chown -R 54321:54321 ~/..; GABION=~/gabion setpriv --reuid 54321 --regid 54321 --clear-groups",
                GABION.display()
            ),
            false => "unshare --map-current-user".to_owned(),
        };
        output(self.command("sh").args(["-ec", &format!("{become_other} sh -ec \"$0\""), script]))
    }
}

pub struct Asked<'a> {
    pub head: &'a str,
    pub path: &'a str,
    pub stream: &'a mut TcpStream,
}

impl Asked<'_> {
    /// `start` is the status, and then any headers. Always true.
    pub fn reply(&mut self, start: &str, body: impl AsRef<[u8]>) -> bool {
        let head = format!("HTTP/1.1 {start}\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
        let _ = self.stream.write_all(&[head.as_bytes(), body.as_ref()].concat());
        true
    }
}

pub struct Registry {
    pub address: String,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Registry {
    /// It serves `tags` in every repository, unless `intercept` has answered.
    pub fn start(
        blobs: Blobs,
        tags: &[(&str, &Value)],
        intercept: impl Fn(&mut Asked<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let (listener, seen) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let tags: BTreeMap<String, String> = tags
            .iter()
            .map(|(tag, top)| ((*tag).to_owned(), top["digest"].as_str().unwrap().to_owned()))
            .collect();
        let registry = Self { address: listener.local_addr().unwrap().to_string(), seen: seen.clone() };
        let answer = Arc::new(move |mut stream: TcpStream| {
            let head = read_head(&mut BufReader::new(&stream))?;
            seen.lock().unwrap().push(head.clone());
            let mut asked = Asked { head: &head, path: head.split(' ').nth(1)?, stream: &mut stream };
            let last = asked.path.rsplit('/').next()?;
            Some(
                intercept(&mut asked)
                    || match blobs.0.get(tags.get(last).map_or(last, String::as_str)) {
                        Some(bytes) => asked.reply("200 OK", bytes),
                        None if last == "list" => asked
                            .reply("200 OK", json!({ "tags": tags.keys().collect::<Vec<_>>() }).to_string()),
                        None => asked.reply(if last.is_empty() { "200 OK" } else { "404 Not Found" }, "{}"),
                    },
            )
        });
        std::thread::spawn(move || {
            for (stream, answer) in listener.incoming().flatten().zip(std::iter::repeat(answer)) {
                std::thread::spawn(move || answer(stream));
            }
        });
        registry
    }

    /// How many requests had these words in their heads.
    pub fn count(&self, words: &str) -> usize {
        self.seen.lock().unwrap().iter().filter(|head| head.contains(words)).count()
    }
}
