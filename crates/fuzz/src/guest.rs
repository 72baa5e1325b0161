//! Targets for what a guest, or the kernel under it, sends to the host.

use std::path::Path;

use gabion_base::channel::{frame, unframe};
use gabion_base::{transfer, tree};
use gabion_guest::protocol::FromGuest;
use gabion_jail::Users;
use gabion_machine::FromTunnel;
use gabion_machine::files::{FileServer, Outcome};
use gabion_machine::gvisor::strace::Strace;
use gabion_machine::gvisor::trace::Trace;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::input::messages;
use crate::refusal::check_refusal;
use crate::scratch::Scratch;

const MIB: usize = 1 << 20;
const FUSE_REQUEST_ID: u8 = 77;

/// Puts the length before `body`, as a channel's frame has it.
fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// Checks that a decoded message holds no more than its frame did, and that encoding it again does not change its meaning.
pub fn frames(input: &[u8]) {
    fn check<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        let Ok(Some((message, length))) = unframe::<T>(bytes, MIB) else { return };
        let passed = frame(&message).unwrap();
        assert!(passed.len() <= length && length <= bytes.len());
        assert_eq!(frame(&unframe::<T>(&passed, MIB).unwrap().unwrap().0).unwrap(), passed);
    }
    for bytes in [input, &framed(input)] {
        check::<FromGuest>(bytes);
        check::<FromTunnel>(bytes);
    }
    gabion_guest::connect::parse_address(input);
}

/// Checks that the stream of `gabion cp`, on its way to the host, writes nothing outside its destination.
pub fn copy(input: &[u8]) {
    let scratch = Scratch::new();
    let (into, _) = scratch.directory("into");
    let stream: Vec<u8> = messages(input).flat_map(framed).collect();
    let open = |path: &Path| Ok(tree::open_root(path)?);
    check_refusal(transfer::receive(&mut &stream[..], &into, Some("copy".as_ref()), &open));
    assert!(std::fs::read_dir(into).unwrap().all(|entry| entry.unwrap().file_name() == "copy"));
    scratch.check_that_nothing_escaped();
}

/// Makes a FUSE request, whose header is a `fuse_in_header` (fuse(4)).
fn fuse_request(opcode: u8, node: u8, arguments: &[u8]) -> Vec<u8> {
    let mut request = Vec::new();
    // The length is left at 0.
    request.extend(0_u32.to_ne_bytes());
    request.extend(u32::from(opcode).to_ne_bytes());
    request.extend(u64::from(FUSE_REQUEST_ID).to_ne_bytes());
    request.extend(u64::from(node).to_ne_bytes());
    // So are the caller's uid, gid and pid, and the padding.
    request.extend([0; 16]);
    request.extend(arguments);
    request
}

/// Checks that the file server's replies are well formed. Each message is a byte for the opcode, a byte for the node, and the
/// arguments. Node 2 is the scratch directory.
pub fn fuse(input: &[u8]) {
    let _scratch = Scratch::new();
    let mut files = FileServer::new(Vec::new(), Users::One, MIB as u64);
    let look_up_scratch: &[u8] = b"\x01\x01scratch\0";
    for message in [look_up_scratch].into_iter().chain(messages(input)) {
        let [opcode, node, arguments @ ..] = message else { continue };
        let request = fuse_request(*opcode, *node, arguments);
        let outcome = match files.answer(&request, None) {
            Outcome::Allocation(_) => files.answer(&request, Some(Ok(()))),
            outcome => outcome,
        };
        if let Outcome::Reply(reply) = outcome {
            assert!(
                reply.len() <= MIB
                    && reply[..4] == (reply.len() as u32).to_ne_bytes()
                    && reply[8] == FUSE_REQUEST_ID
            );
        }
    }
}

/// Feeds in gVisor's trace points. A message that starts with `strace` is fed in as a line of gVisor's log instead.
pub fn trace(input: &[u8]) {
    let mut trace = Trace::of(None, Strace::of(None));
    for (count, message) in (1..).zip(messages(input)) {
        if message.starts_with(b"strace") {
            let line = serde_json::json!({ "msg": String::from_utf8_lossy(message) });
            trace.strace.note(format!("{line}\n").as_bytes());
        } else {
            trace.note(message);
        }
        assert!(trace.programs.len() <= count);
    }
}
