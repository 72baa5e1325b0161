//! Finds what a microVM needs on the host, and chooses what it starts from: a saved boot, which is made on first use, or a
//! sandbox's saved memory.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result, digest, tree};
use rustix::fs::FlockOperation;

use super::vmm::{self, SelectedVmm, Shape, Vmm};
use super::vmm_jail::{JailedVmm, open_kvm};
use super::{initramfs, kernel};
use crate::config::Origin;
use crate::console::Console;
use crate::program;
use crate::wire::{FromTunnel, Wire};

/// The host's programs and files for a microVM of one shape.
pub struct Host {
    pub shape: Shape,
    /// The directory that has the kernel, the saved boots and the copies of the guest.
    cache: PathBuf,
    vmm: PathBuf,
    guest: PathBuf,
    timeout: Duration,
}

impl Host {
    /// Fails with advice if the VMM, KVM or the kernel is missing. No VMM is taken from `project`.
    pub fn find(cache: &Path, project: &Path, shape: Shape, timeout: Duration) -> Result<Self> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::new("microVMs need x86-64").fix("use --isolation gvisor"));
        }
        let missing = || {
            Error::new(format!("the microvm tier needs {}, which is not installed", SelectedVmm::PROGRAM))
                .fix(SelectedVmm::HOW_TO_INSTALL)
        };
        let vmm = program::find(SelectedVmm::PROGRAM, project).ok_or_else(missing)?;
        if !shape.is_emulated {
            open_kvm()?;
        }
        if !kernel::directory(cache).join(kernel::IMAGE).exists() {
            return Err(
                Error::new("the microvm tier has no kernel yet").fix("run once: gabion prepare microvm")
            );
        }
        Ok(Self { shape, cache: cache.to_owned(), vmm, guest: program::guest(cache)?, timeout })
    }

    /// Returns a digest of the processor's model and features. Memory that was saved on one kind of processor may use what
    /// another lacks.
    pub fn processor() -> String {
        let lines = File::open("/proc/cpuinfo")
            .into_iter()
            .flat_map(|file| BufReader::new(file).lines().map_while(std::io::Result::ok));
        let description = lines
            .take_while(|line| !line.is_empty())
            .filter(|line| ["model", "flags"].iter().any(|key| line.starts_with(key)));
        digest(description.collect::<String>().as_bytes())[..16].to_owned()
    }

    /// Builds the VMM's jail, for a `snapshot` of a sandbox's memory or else for a boot. `make_scratch` makes an empty
    /// directory, which only a boot that is not saved needs.
    pub fn start(
        &self,
        snapshot: Option<&Path>,
        make_scratch: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<JailedVmm> {
        match snapshot {
            Some(saved) => self.build_jail(Origin::Snapshot, saved),
            None if std::env::var_os("GABION_COLD_BOOT").is_some_and(|value| !value.is_empty()) => {
                let scratch = make_scratch()?;
                self.write_initramfs(&scratch)?;
                self.build_jail(Origin::Boot, &scratch)
            }
            None => self.build_jail(Origin::SavedBoot, &self.saved_boot()?),
        }
    }

    fn write_initramfs(&self, directory: &Path) -> Result<()> {
        let path = directory.join("initramfs");
        initramfs::write(&path, &self.guest, &kernel::directory(&self.cache).join(kernel::MODULES))
            .cannot_on("write", &path)?;
        set_mode(&path, 0o644)?;
        set_mode(directory, 0o755)
    }

    /// Returns the directory of the saved boot that fits this host and shape, and makes it if it is missing.
    fn saved_boot(&self) -> Result<PathBuf> {
        let stamps =
            [&self.vmm, &kernel::directory(&self.cache).join(kernel::IMAGE)].map(|path| program::stamp(path));
        let release = rustix::system::uname().release().to_owned();
        let key = format!(
            "{stamps:?} {:?} {:?} {release:?} {}",
            self.guest.file_name(),
            self.shape,
            Self::processor()
        );
        let path = self.cache.join(format!("boot-{}", &digest(key.as_bytes())[..16]));
        if program::touch_if_present(&path) {
            return Ok(path);
        }
        let cache = tree::open_root(&self.cache).cannot_on("lock", &self.cache)?;
        rustix::fs::flock(&cache, FlockOperation::LockExclusive).cannot_on("lock", &self.cache)?;
        // Another start may have saved the boot while this one waited for the lock.
        if path.exists() {
            return Ok(path);
        }
        let draft = self.cache.join("draft-boot");
        let remove_draft = || tree::remove(&cache, "draft-boot".as_ref()).cannot_on("remove", &draft);
        remove_draft()?;
        std::fs::create_dir(&draft).cannot_on("make", &draft)?;
        let saved =
            self.save_boot(&draft).and_then(|()| std::fs::rename(&draft, &path).cannot_on("write", &path));
        if let Err(error) = saved {
            let _ = remove_draft();
            return Err(error);
        }
        program::trim_cache(&self.cache, "boot-");
        Ok(path)
    }

    /// Boots a machine, and saves its memory and state in `draft`. Nothing of any sandbox is in them.
    fn save_boot(&self, draft: &Path) -> Result<()> {
        let create = |name: &str| File::create_new(draft.join(name)).cannot_on("write", draft.join(name));
        let memory = create("memory")?;
        let mut state = create("state")?;
        memory.set_len(self.shape.ram).cannot("make the microVM's memory")?;
        set_mode(&draft.join("memory"), 0o666)?;
        self.write_initramfs(draft)?;

        let mut jailed_vmm = self.build_jail(Origin::BootToSave, draft)?;
        jailed_vmm.jail.seal(Vec::new(), gabion_jail::cgroup::CgroupMounts::None, None);
        let [wire, control, console] = jailed_vmm.begin()?;
        let mut wire = Wire::duplex(wire).cannot("reach the guest")?;
        let mut console = Console::new(console);
        let began = Instant::now();
        let mut control = vmm::connect(control, Origin::BootToSave, self.timeout)
            .map_err(|_| super::ended_error(&mut console))?;
        let first_message = wire.receive(self.timeout);
        if !matches!(first_message, Ok(Some(FromTunnel::Booted))) {
            return Err(if began.elapsed() >= self.timeout {
                super::timeout_error(self.timeout)
            } else {
                super::ended_error(&mut console)
            });
        }
        control.pause().cannot("save the microVM's boot")?;
        control.save(&mut state, self.shape.ram, true).cannot("save the microVM's boot")?;
        drop(jailed_vmm);

        std::fs::remove_file(draft.join("initramfs")).cannot_on("write", draft)?;
        memory.sync_all().cannot_on("write", draft)?;
        state.sync_all().cannot_on("write", draft)?;
        set_mode(&draft.join("memory"), 0o444)?;
        set_mode(&draft.join("state"), 0o444)
    }

    fn build_jail(&self, origin: Origin, start_files: &Path) -> Result<JailedVmm> {
        let kernel = kernel::directory(&self.cache).join(kernel::IMAGE);
        JailedVmm::build(&self.vmm, self.shape, &kernel, origin, start_files)
    }
}

/// Sets a mode that lets the VMM in, since its user is not the caller when the caller is root. The state directory keeps
/// everyone else out.
fn set_mode(path: &Path, mode: u32) -> Result<()> {
    std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).cannot_on("open up", path)
}
