//! The `gvisor` and `microvm` tiers. Their jail is that of the `process` tier, and its PID 1, the relay, runs another
//! kernel on the jail's files.

mod mounts;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, text};
use gabion_jail::cgroup::Limits;
use gabion_jail::{
    Confinement, Content, Entry, HostSource, Identity, Jail, Kernel, MountOrigin, Plan, Walls,
};
use gabion_machine::vm::{self, Shape};
use gabion_machine::{RelayConfig, Setup, gvisor, program};
use gabion_policy::units::{MIB, show_size};
use gabion_policy::{Isolation, VmAccel};
use gabion_store::{ScratchDirectory, Store};
use gabion_tier::{Machine, MachineRequest, RestoreConditions, Tier};

// These are the files in a directory of saved memory, beside runsc's own.
const MACHINE_STATE_FILE: &str = "state";
const RELAY_STATE_FILE: &str = "relay";
const GUEST_PROGRAM_FILE: &str = "guest";

const GVISOR_MEMORY_OVERHEAD: u64 = 96 * MIB;
/// This includes the emulator's translated code.
const VMM_MEMORY_OVERHEAD: u64 = 384 * MIB;
const MAX_VM_CORES: u64 = 64;
/// Linux allows no more tasks than this. See `pid_max` in proc(5).
const MAX_TASKS: u64 = 4 << 20;

const KVM_BOOT_TIMEOUT: Duration = Duration::from_secs(8);
/// This is for gVisor, and for an emulated microVM.
const SLOW_BOOT_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_RESTORE_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct MachineTier {
    pub isolation: Isolation,
    pub kernel: Kernel,
}

impl Tier for MachineTier {
    fn isolation(&self) -> Isolation {
        self.isolation
    }

    fn kernel(&self) -> Kernel {
        self.kernel
    }

    fn spawn_guest(&self, store: &Store, identity: Identity, has_secrets: bool) -> Result<Jail> {
        gabion_tier::spawn_in_namespaces(store, identity, has_secrets, run_init)
    }

    fn find_machine(&self, request: MachineRequest<'_>) -> Result<Option<Box<dyn Machine>>> {
        Ok(Some(Box::new(JailedKernel::find(request)?)))
    }
}

/// Runs as a jail's PID 1, which is the relay to another kernel, or else the guest itself. Returns its exit status.
pub(crate) fn run_init(host: Channel, walls: Result<Walls>) -> i32 {
    match walls {
        Ok(walls) if walls.hosted_kernel != Kernel::Host => gabion_machine::relay(host, walls),
        walls => gabion_guest::main(host, walls),
    }
}

/// What runs the sandbox's kernel.
enum Backend {
    /// This has the path of runsc.
    Gvisor(PathBuf),
    Vm(vm::Host),
}

/// gVisor or a microVM, for one sandbox.
struct JailedKernel {
    backend: Backend,
    vmm: Option<vm::JailedVmm>,
    setup: Setup,
    /// The limit on CPU time, in thousandths of a core.
    cpus: u64,
    boot_timeout: Duration,
    guest_program: PathBuf,
    save_to: Option<PathBuf>,
    restore_from: Option<PathBuf>,
    /// The directory of a boot that is not saved, which is kept until the VMM has ended.
    _scratch: Option<ScratchDirectory>,
}

impl JailedKernel {
    /// Finds the programs that the tier needs.
    fn find(request: MachineRequest<'_>) -> Result<Self> {
        let MachineRequest { store, project, identity, accel, limits, max_file_size, saving, saved } =
            request;
        let machines_directory = store.machines()?;
        let is_emulated = accel == VmAccel::Emulated;
        let boot_timeout = boot_timeout(identity.kernel == Kernel::Vm && !is_emulated)?;
        let backend = if identity.kernel == Kernel::Gvisor {
            Backend::Gvisor(find_runsc(project)?)
        } else {
            let shape = vm_shape(limits, is_emulated);
            Backend::Vm(vm::Host::find(&machines_directory, project, shape, boot_timeout)?)
        };
        let guest_program = match &saved {
            Some(saved) => saved.join(GUEST_PROGRAM_FILE),
            None => program::guest(&machines_directory)?,
        };
        let setup = Setup {
            confinement: Confinement {
                kernel: identity.kernel,
                users: identity.users(),
                forbid_set_id: false,
                visible_cores: None,
            },
            owner: identity.inside,
            memory: limits.memory,
            tasks: limits.tasks,
            largest_file: max_file_size,
        };
        Ok(Self {
            backend,
            vmm: None,
            setup,
            cpus: limits.cpus,
            boot_timeout,
            guest_program,
            save_to: saving,
            restore_from: saved,
            _scratch: None,
        })
    }

    fn add_runsc_entries(&self, runsc: &Path, plan: &mut Plan) {
        add_outer_bind(plan, runsc, gvisor::RUNSC, false);
        add_outer_bind(plan, &self.guest_program, gvisor::PROGRAM, false);
        if let Some(directory) = &self.restore_from {
            add_outer_bind(plan, directory, gvisor::SAVED, false);
        }
        if let Some(directory) = &self.save_to {
            add_outer_bind(plan, directory, gvisor::SAVING, true);
        }
        let entries = [
            ("/dev/null", Content::Device),
            ("/dev/zero", Content::Device),
            ("/dev/random", Content::Device),
            ("/dev/urandom", Content::Device),
            // The relay mounts over a part of `/proc`, and runsc may mount its own only while some other is whole.
            ("/proc", Content::Processes),
            ("/whole", Content::Processes),
            (gvisor::SCRATCH, Content::SharedMemory { size: 16 * MIB }),
        ];
        plan.outer.extend(entries.map(|(path, content)| Entry { path: path.into(), content }));
    }

    fn create_state_files(&self, directory: &Path) -> io::Result<Vec<OwnedFd>> {
        for entry in std::fs::read_dir(directory)? {
            std::fs::remove_file(entry?.path())?;
        }
        // gVisor maps the guest's program into memory, so a restore needs the very same file.
        if matches!(self.backend, Backend::Gvisor(_)) {
            let kept = directory.join(GUEST_PROGRAM_FILE);
            if std::fs::hard_link(&self.guest_program, &kept).is_err() {
                std::fs::copy(&self.guest_program, &kept)?;
            }
        }
        let mut files = Vec::new();
        for name in [MACHINE_STATE_FILE, RELAY_STATE_FILE] {
            let file = File::create_new(directory.join(name))?;
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
            files.push(file.into());
        }
        Ok(files)
    }
}

impl Machine for JailedKernel {
    fn outer_limits(&self) -> Limits {
        let (memory, tasks) = match &self.backend {
            // Each address space inside takes a few threads of the host's.
            Backend::Gvisor(_) => (self.setup.memory + GVISOR_MEMORY_OVERHEAD, self.setup.tasks * 4 + 512),
            Backend::Vm(host) => (host.shape.ram + VMM_MEMORY_OVERHEAD, host.shape.cores + 64),
        };
        Limits { memory, cpus: self.cpus, tasks: tasks.min(MAX_TASKS) }
    }

    fn prepare(&mut self, store: &Store, plan: &mut Plan) -> Result<()> {
        if let Some(directory) = &self.save_to {
            std::fs::create_dir_all(directory).cannot_on("make", directory)?;
            // The relay may be another user, and the sandbox's directory keeps all others out.
            std::fs::set_permissions(directory, PermissionsExt::from_mode(0o777))
                .cannot_on("make", directory)?;
        }
        match &self.backend {
            Backend::Gvisor(runsc) => self.add_runsc_entries(runsc, plan),
            Backend::Vm(host) => {
                let make_scratch = || {
                    let scratch = self._scratch.insert(store.scratch()?);
                    Ok(scratch.0.clone())
                };
                self.vmm = Some(host.start(self.restore_from.as_deref(), make_scratch)?);
            }
        }
        Ok(())
    }

    fn vmm(&mut self) -> Option<&mut Jail> {
        self.vmm.as_mut().map(|vmm| &mut vmm.jail)
    }

    fn begin(&mut self, jail: &mut Jail, name: &str, plan: &Plan) -> Result<()> {
        // A microVM's root has disks of its own, so the relay enforces the ban on set-id files for the host's.
        self.setup.confinement.forbid_set_id = plan.forbid_set_id && !self.setup.confinement.owns_kernel();
        let is_restoring = self.restore_from.is_some();
        let timeout =
            if is_restoring { self.boot_timeout.max(MIN_RESTORE_TIMEOUT) } else { self.boot_timeout };
        let has_fixed_link = plan.entries.iter().any(|entry| matches!(entry.content, Content::FixedLink(_)));
        let message = RelayConfig {
            guards_mount_points: plan.forbid_set_id || has_fixed_link,
            name: name.to_owned(),
            setup: self.setup,
            mounts: mounts::describe(plan),
            shared: mounts::shared_with_host(plan),
            is_lasting: self.save_to.is_some(),
            resumes: is_restoring,
            vm: self.vmm.as_ref().map(|vmm| vmm.origin),
            patience: timeout,
        };
        let mut descriptors: Vec<OwnedFd> = Vec::new();
        if let Some(directory) = &self.restore_from {
            let path = directory.join(RELAY_STATE_FILE);
            descriptors.push(File::open(&path).cannot_on("read", &path)?.into());
        }
        if let Some(vmm) = &mut self.vmm {
            descriptors.extend(vmm.begin()?);
        }
        // If the relay has failed, its reason is waiting on the channel.
        let _ = jail.channel.send_with(&message, descriptors);
        Ok(())
    }

    fn conditions(&self) -> RestoreConditions {
        let Setup { confinement, owner, memory, .. } = self.setup;
        let kernel = match &self.backend {
            Backend::Gvisor(runsc) => format!("gVisor, build {}", program::stamp(runsc).unwrap_or_default()),
            Backend::Vm(host) if host.shape.is_emulated => "an emulated microVM".to_owned(),
            Backend::Vm(host) => format!("a microVM with {} cores", host.shape.cores),
        };
        let guest_version = format!("{}.{}", gabion_guest::protocol::VERSION, gabion_machine::VERSION);
        let conditions = [
            ("version of the guest", guest_version),
            ("kernel", kernel),
            ("processor", vm::Host::processor()),
            ("--memory", show_size(memory)),
            ("--pids", self.setup.tasks.saturating_sub(1).to_string()),
            ("user", format!("{}:{} of {:?}", owner.uid, owner.gid, confinement.users)),
        ];
        RestoreConditions(conditions.map(|(name, value)| (name.to_owned(), value)).into())
    }

    fn begin_saving(&self) -> Result<(&Path, Vec<OwnedFd>)> {
        let Some(directory) = &self.save_to else {
            return Err(Error::new("only a lasting sandbox's memory can be saved"));
        };
        let files = self.create_state_files(directory).cannot_on("write", directory)?;
        Ok((directory, files))
    }
}

fn boot_timeout(uses_kvm: bool) -> Result<Duration> {
    match std::env::var("GABION_BOOT_TIMEOUT") {
        Ok(value) if !value.is_empty() => {
            let seconds = value
                .parse::<u32>()
                .cannot("use GABION_BOOT_TIMEOUT")
                .map_err(|error| error.fix("give it a number of seconds"))?;
            Ok(Duration::from_secs(seconds.into()))
        }
        _ if uses_kvm => Ok(KVM_BOOT_TIMEOUT),
        _ => Ok(SLOW_BOOT_TIMEOUT),
    }
}

fn find_runsc(project: &Path) -> Result<PathBuf> {
    let Some(runsc) = program::find("runsc", project) else {
        return Err(Error::new("the gvisor tier needs runsc, which is not installed").fix(
            "install runsc 20240729 or later: sudo apt install runsc (on Debian 12, from bookworm-backports)",
        ));
    };
    if is_script(&runsc) {
        let message = format!("{} is a script, and its jail has no shell", text::path(&runsc));
        return Err(Error::new(message).fix("put the real runsc first on PATH"));
    }
    Ok(runsc)
}

fn is_script(program: &Path) -> bool {
    let Ok(mut file) = File::open(program) else { return false };
    let mut magic = [0; 2];
    let read = file.read_exact(&mut magic);
    read.is_ok() && magic == *b"#!"
}

fn vm_shape(limits: Limits, is_emulated: bool) -> Shape {
    let host_cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| u64::from(cores.count()));
    let cores =
        if is_emulated { 1 } else { limits.cpus.div_ceil(1000).clamp(1, host_cores.min(MAX_VM_CORES)) };
    Shape { ram: Shape::ram_for(limits.memory), cores, is_emulated }
}

/// Mounts a path of the host at `target` in the jail, outside the sandbox's root.
fn add_outer_bind(plan: &mut Plan, source: &Path, target: &str, writable: bool) {
    let is_directory = source.is_dir();
    let from = MountOrigin::Source(plan.sources.len(), PathBuf::new());
    plan.sources.push(HostSource {
        path: source.to_owned(),
        is_directory,
        owner: None,
        must_own: false,
        is_written_through: false,
    });
    plan.outer.push(Entry { path: target.into(), content: Content::Bind { from, is_directory, writable } });
}
