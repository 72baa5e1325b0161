//! Implements the VMM's interface with QEMU's `microvm` machine, which is controlled through QMP, its JSON monitor.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gabion_base::channel::PollSource;
use gabion_jail::sys;
use rustix::event::PollFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};

use super::vmm::{Control, KERNEL, START_FILES, Shape, Vmm, VmmDescriptors};
use crate::config::Origin;

const MAX_LINE_LENGTH: u64 = 1 << 20;
const MAX_EVENTS: usize = 1000;
/// The timeout for each answer. It is long because loading a machine takes as long as reading its memory does.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

/// A connection to QEMU's monitor.
pub struct Qemu(BufReader<UnixStream>);

/// Measures the rate of the host's time-stamp counter, which is also the emulator's. A kernel that measures it by itself
/// under emulation sometimes hangs.
fn cycles_per_millisecond() -> u64 {
    let (first_cycles, first_time) = read_clocks();
    std::thread::sleep(Duration::from_millis(20));
    let (last_cycles, last_time) = read_clocks();
    let cycles = u128::from(last_cycles.wrapping_sub(first_cycles));
    (cycles * 1_000_000 / (last_time - first_time).as_nanos()) as u64
}

/// Reads the time-stamp counter and the clock together. Of several tries, it takes the one that was quickest.
fn read_clocks() -> (u64, Instant) {
    let sample = || {
        let cycles = sys::cycles();
        let time = Instant::now();
        (sys::cycles().wrapping_sub(cycles), (cycles, time))
    };
    let (mut least_delay, mut best) = sample();
    for _ in 1..16 {
        let (delay, reading) = sample();
        if delay < least_delay {
            least_delay = delay;
            best = reading;
        }
    }
    best
}

impl Vmm for Qemu {
    const PROGRAM: &str = "qemu-system-x86_64";
    const HOW_TO_INSTALL: &str =
        "install QEMU 8.2 or later: sudo apt install qemu-system-x86 (on Debian 12, from bookworm-backports)";

    fn arguments(
        Shape { ram, cores, is_emulated }: Shape,
        origin: Origin,
        descriptors: VmmDescriptors,
    ) -> Vec<OsString> {
        let VmmDescriptors { wire, control, console, kvm } = descriptors;
        let memory = match origin {
            Origin::Boot | Origin::Snapshot => "memory-backend-ram".to_owned(),
            Origin::BootToSave => format!("memory-backend-file,mem-path={START_FILES}/memory,share=on"),
            Origin::SavedBoot => {
                format!("memory-backend-file,mem-path={START_FILES}/memory,share=off,readonly=on,rom=off")
            }
        };
        let processor = match kvm {
            _ if is_emulated => "-accel tcg,tb-size=128 -cpu max,la57=off".to_owned(),
            Some(kvm) => format!("-add-fd fd={kvm},set=1 -accel kvm,device=/dev/fdset/1 -cpu host"),
            None => "-accel kvm -cpu host".to_owned(),
        };
        let common = format!(
            "-nodefaults -no-user-config -display none -no-reboot -machine microvm,memory-backend=ram {processor} \
             -smp {cores} -m {ram}b -object {memory},id=ram,size={ram} -kernel {KERNEL} \
             -chardev socket,id=console,fd={console} -serial chardev:console \
             -chardev socket,id=control,fd={control} -mon chardev=control,mode=control \
             -global virtio-mmio.force-legacy=false -device virtio-serial-device,max_ports=2 \
             -chardev socket,id=wire,fd={wire} -device virtserialport,chardev=wire,nr=1"
        );
        let for_origin = if matches!(origin, Origin::Boot | Origin::BootToSave) {
            let mut command_line = "console=ttyS0 quiet panic=-1 reboot=t random.trust_cpu=on".to_owned();
            if is_emulated {
                command_line += &format!(
                    " tsc_early_khz={} tsc=reliable no_timer_check mitigations=off",
                    cycles_per_millisecond()
                );
            }
            vec!["-initrd".into(), format!("{START_FILES}/initramfs"), "-append".into(), command_line]
        } else {
            vec!["-incoming".into(), "defer".into()]
        };
        common.split_whitespace().map(Into::into).chain(for_origin.into_iter().map(Into::into)).collect()
    }

    fn connect(socket: OwnedFd, origin: Origin, timeout: Duration) -> io::Result<Box<dyn Control>> {
        let socket = UnixStream::from(socket);
        socket.set_read_timeout(Some(ANSWER_TIMEOUT.max(timeout)))?;
        let mut qemu = Self(BufReader::new(socket));
        // The first line is QEMU's greeting.
        qemu.read_message()?;
        qemu.call("qmp_capabilities", json!({}), None)?;
        if matches!(origin, Origin::SavedBoot | Origin::Snapshot) {
            qemu.prepare_migration(origin == Origin::SavedBoot)?;
            qemu.migrate("migrate-incoming", &format!("file:{START_FILES}/state"), || Ok(()))?;
            qemu.resume()?;
        }
        Ok(Box::new(qemu))
    }
}

impl Qemu {
    fn read_message(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE_LENGTH).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    fn send(
        &mut self,
        command: &str,
        arguments: &Value,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let line = json!({ "execute": command, "arguments": arguments }).to_string() + "\n";
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        rustix::net::sendmsg(self.0.get_ref(), &[IoSlice::new(line.as_bytes())], &mut control, flags)?;
        Ok(())
    }

    /// Reads a message, and fails if it is an error.
    fn read_checked(&mut self) -> io::Result<Value> {
        let message = self.read_message()?;
        if let Some(reason) = message["error"]["desc"].as_str() {
            return Err(io::Error::other(gabion_base::text::escape(reason)));
        }
        Ok(message)
    }

    /// Reads up to a command's return. If a migration ended meanwhile, returns whether it succeeded.
    fn wait_for_return(&mut self) -> io::Result<Option<bool>> {
        let mut migration_succeeded = None;
        for _ in 0..MAX_EVENTS {
            let message = self.read_checked()?;
            if message["event"] == "MIGRATION" {
                migration_succeeded = migration_result(&message);
            }
            if message.get("return").is_some() {
                return Ok(migration_succeeded);
            }
        }
        Err(no_answer())
    }

    /// Reads up to the end of a migration, and returns whether it succeeded.
    fn wait_for_migration(&mut self) -> io::Result<bool> {
        for _ in 0..MAX_EVENTS {
            let message = self.read_checked()?;
            if message["event"] == "MIGRATION"
                && let Some(succeeded) = migration_result(&message)
            {
                return Ok(succeeded);
            }
        }
        Err(no_answer())
    }

    /// Sends a command, and waits for its return.
    fn call(
        &mut self,
        command: &str,
        arguments: Value,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        self.send(command, &arguments, descriptor)?;
        self.wait_for_return()?;
        Ok(())
    }

    fn prepare_migration(&mut self, is_boot: bool) -> io::Result<()> {
        let capabilities = json!([{ "capability": "events", "state": true }, { "capability": "x-ignore-shared", "state": is_boot }]);
        self.call("migrate-set-capabilities", json!({ "capabilities": capabilities }), None)
    }

    /// Starts a migration, runs `meanwhile`, and waits for the migration to end.
    fn migrate(
        &mut self,
        command: &str,
        uri: &str,
        meanwhile: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.send(command, &json!({ "uri": uri }), None)?;
        let early_result = self.wait_for_return()?;
        let outcome = meanwhile();
        let succeeded = match early_result {
            Some(succeeded) => succeeded,
            None => self.wait_for_migration()?,
        };
        outcome?;
        if succeeded { Ok(()) } else { Err(io::Error::other("QEMU's migration failed")) }
    }
}

/// Returns whether the migration succeeded, or `None` if this `MIGRATION` event is not its end.
fn migration_result(event: &Value) -> Option<bool> {
    match event["data"]["status"].as_str() {
        Some("completed") => Some(true),
        Some("failed") => Some(false),
        _ => None,
    }
}

fn no_answer() -> io::Error {
    io::Error::other("QEMU does not answer")
}

impl Control for Qemu {
    fn source(&self) -> PollSource<'_> {
        Some((self.0.get_ref().as_fd(), PollFlags::IN))
    }

    /// QEMU stops a machine that KVM cannot go on with, but does not exit. The `STOP` events of pauses that were asked for
    /// have already been read.
    fn is_still_running(&mut self) -> bool {
        self.read_message().is_ok_and(|line| line["event"] != "STOP")
    }

    fn pause(&mut self) -> io::Result<()> {
        self.call("stop", json!({}), None)
    }

    fn resume(&mut self) -> io::Result<()> {
        self.call("cont", json!({}), None)
    }

    /// The state goes through a socket, so that QEMU never has the file.
    fn save(&mut self, destination: &mut File, max_size: u64, is_boot: bool) -> io::Result<()> {
        let (reader, qemu_end) = UnixStream::pair()?;
        reader.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        self.prepare_migration(is_boot)?;
        self.call("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 }), None)?;
        self.call("getfd", json!({ "fdname": "saved" }), Some(qemu_end.as_fd()))?;
        drop(qemu_end);
        let copy =
            || io::copy(&mut BufReader::with_capacity(1 << 20, reader.take(max_size)), destination).map(drop);
        self.migrate("migrate", "fd:saved", copy)?;
        // QEMU saves a machine again only after it has run. The workload stays frozen meanwhile.
        if !is_boot {
            self.resume()?;
            self.pause()?;
        }
        Ok(())
    }
}
