//! Puts the VMM in a jail of its own, which has the host's programs, the kernel and the files that the machine
//! starts from.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, raw, text};
use gabion_jail::{Content, Entry, HostSource, Identity, Jail, MountOrigin, Plan, Walls};
use serde::{Deserialize, Serialize};

use super::vmm::{KERNEL, START_FILES, SelectedVmm, Shape, Vmm, VmmDescriptors};
use crate::config::Origin;

const KVM: &str = "/dev/kvm";
/// The parts of the host that the VMM can read.
const SYSTEM_PATHS: [&str; 9] = [
    "/usr",
    "/bin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/sys/devices/system/cpu",
];

/// A VMM's jail, which waits for [`Jail::seal`] and then for [`JailedVmm::begin`].
pub struct JailedVmm {
    pub jail: Jail,
    pub origin: Origin,
    request: LaunchRequest,
}

/// Tells the jail's first process which VMM to become.
#[derive(Serialize, Deserialize)]
struct LaunchRequest {
    #[serde(with = "raw")]
    program: PathBuf,
    shape: Shape,
    origin: Origin,
    /// Whether `/dev/kvm` comes as a descriptor, because the VMM's user may not open it.
    is_given_kvm: bool,
}

impl JailedVmm {
    /// Builds the jail for the VMM at `program`. `start_files` is the directory that `origin` refers to.
    pub(super) fn build(
        program: &Path,
        shape: Shape,
        kernel: &Path,
        origin: Origin,
        start_files: &Path,
    ) -> Result<Self> {
        let identity = Identity::for_caller()?;
        let mut jail = Jail::spawn(identity, become_vmm)?;
        let mut plan = Plan { hostname: "vmm".to_owned(), largest_file: u64::MAX, ..Plan::default() };
        for path in private_installation(program) {
            add_bind(&mut plan, &path, &path, false);
        }
        add_bind(&mut plan, kernel, Path::new(KERNEL), false);
        add_bind(&mut plan, start_files, Path::new(START_FILES), origin == Origin::BootToSave);

        let is_given_kvm = !shape.is_emulated && identity.remapped.is_some();
        let mut devices = vec!["/dev/null", "/dev/urandom"];
        if !shape.is_emulated && !is_given_kvm {
            devices.push(KVM);
        }
        let mut entries = system_entries();
        entries.extend(devices.into_iter().map(|path| Entry { path: path.into(), content: Content::Device }));
        jail.begin(entries);
        jail.build(&plan)?;
        let request = LaunchRequest { program: program.to_owned(), shape, origin, is_given_kvm };
        Ok(Self { jail, origin, request })
    }

    /// Starts the VMM. Returns the other ends of the wire, of its control socket and of its console.
    pub fn begin(&mut self) -> Result<[OwnedFd; 3]> {
        let pair = || UnixStream::pair().cannot("make a socket pair");
        let (wire, vmm_wire) = pair()?;
        let (control, vmm_control) = pair()?;
        let (console, vmm_console) = pair()?;
        let mut descriptors: Vec<OwnedFd> = vec![vmm_wire.into(), vmm_control.into(), vmm_console.into()];
        if self.request.is_given_kvm {
            descriptors.push(open_kvm()?);
        }
        let _ = self.jail.channel.send_with(&self.request, descriptors);
        // A successful `exec` closes the channel.
        match self.jail.channel.receive::<Error>() {
            Ok(Some(error)) => Err(error.at("the VMM's jail")),
            _ => Ok([wire.into(), control.into(), console.into()]),
        }
    }
}

/// Returns the files of a VMM that is installed outside the system's directories. A QEMU of the user's own has its
/// libraries and firmware beside its `bin`.
fn private_installation(program: &Path) -> Vec<PathBuf> {
    if SYSTEM_PATHS.iter().any(|system| program.starts_with(system)) {
        return Vec::new();
    }
    let Some(prefix) = program.ancestors().nth(2) else { return Vec::new() };
    let paths = [prefix.join("lib"), prefix.join("lib64"), prefix.join("share/qemu"), program.to_owned()];
    paths.into_iter().filter(|path| path.exists()).collect()
}

fn add_bind(plan: &mut Plan, source: &Path, target: &Path, writable: bool) {
    let is_directory = source.is_dir();
    let from = MountOrigin::Source(plan.sources.len(), PathBuf::new());
    plan.sources.push(HostSource {
        path: source.to_owned(),
        is_directory,
        owner: None,
        must_own: false,
        is_written_through: false,
    });
    plan.entries
        .push(Entry { path: target.to_owned(), content: Content::Bind { from, is_directory, writable } });
}

/// Returns a link or a read-only bind for each of the system's paths that exists.
fn system_entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    for path in SYSTEM_PATHS.map(PathBuf::from) {
        if !path.exists() {
            continue;
        }
        let content = match path.read_link() {
            Ok(target) => Content::Symlink(target),
            Err(_) => Content::Bind {
                from: MountOrigin::Public(path.clone()),
                is_directory: path.is_dir(),
                writable: false,
            },
        };
        entries.push(Entry { path, content });
    }
    entries
}

/// Opens `/dev/kvm`, or says what the user can do to make that work.
pub(super) fn open_kvm() -> Result<OwnedFd> {
    let opened = File::options().read(true).write(true).open(KVM);
    let fix = match opened.as_ref().err().map(io::Error::kind) {
        Some(ErrorKind::PermissionDenied)
            if std::fs::metadata(KVM).is_ok_and(|metadata| metadata.permissions().mode() & 0o060 == 0) =>
        {
            "only its owner may; run: sudo setfacl -m u:$USER:rw /dev/kvm"
        }
        Some(ErrorKind::PermissionDenied) => "join its group, and log in again: sudo usermod -aG kvm $USER",
        _ => "turn virtualisation on in the firmware, or use --isolation gvisor, which needs none",
    };
    opened.map(Into::into).cannot_on("open", KVM).map_err(|error| error.fix(fix))
}

/// The main function of the jail's first process. It returns only if the VMM could not be started.
fn become_vmm(mut supervisor: Channel, walls: Result<Walls>) -> i32 {
    let Err(error) = exec_vmm(&mut supervisor, walls);
    let sent = supervisor.send(&error);
    sent.is_err().into()
}

fn exec_vmm(supervisor: &mut Channel, walls: Result<Walls>) -> Result<Infallible> {
    let walls = walls?;
    let Some(LaunchRequest { program, shape, origin, is_given_kvm }) =
        supervisor.receive().cannot("hear the supervisor")?
    else {
        return Err(Error::new("the supervisor has gone"));
    };
    let mut next_descriptor = || take_inheritable(supervisor).cannot("hear the supervisor");
    let wire = next_descriptor()?;
    let control = next_descriptor()?;
    let console = next_descriptor()?;
    let kvm = if is_given_kvm { Some(next_descriptor()?) } else { None };
    let descriptors = VmmDescriptors {
        wire: wire.as_raw_fd(),
        control: control.as_raw_fd(),
        console: console.as_raw_fd(),
        kvm: kvm.as_ref().map(AsRawFd::as_raw_fd),
    };
    let arguments = SelectedVmm::arguments(shape, origin, descriptors);
    rustix::stdio::dup2_stderr(&console).cannot("connect the console")?;
    walls.confinement.become_user(None).cannot("confine the VMM")?;
    gabion_jail::seccomp::restrict().cannot("confine the VMM")?;
    let cause = std::process::Command::new(&program).args(arguments).env_clear().exec();
    Err(Error::cannot(&format!("run {}", text::path(&program)), &cause))
}

/// Takes the next descriptor that came on the channel, and lets it stay open across `exec`.
fn take_inheritable(channel: &mut Channel) -> io::Result<OwnedFd> {
    let descriptor = channel.descriptor()?;
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty())?;
    Ok(descriptor)
}
