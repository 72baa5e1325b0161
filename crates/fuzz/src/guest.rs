//! What a guest, or the kernel under it, sends to the host.

use std::path::Path;

use gabion_base::channel::{frame, unframe};
use gabion_base::{transfer, tree};
use gabion_guest::protocol::FromGuest;
use gabion_jail::Users;
use gabion_machine::Up;
use gabion_machine::files::{Files, Outcome};
use gabion_machine::gvisor::strace::Strace;
use gabion_machine::gvisor::trace::Trace;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::scratch::Scratch;
use crate::{accepted, messages};

const MIB: usize = 1 << 20;

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// A message holds no more than its frame did, and is passed on as it was understood.
pub fn frames(input: &[u8]) {
    fn check<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        let Ok(Some((message, length))) = unframe::<T>(bytes, MIB) else { return };
        let passed = frame(&message).unwrap();
        assert!(passed.len() <= length && length <= bytes.len());
        assert_eq!(frame(&unframe::<T>(&passed, MIB).unwrap().unwrap().0).unwrap(), passed);
    }
    for bytes in [input, &framed(input)] {
        check::<FromGuest>(bytes);
        check::<Up>(bytes);
    }
    gabion_guest::connect::parse_address(input);
}

/// The stream of `gabion cp`, on its way to the host.
pub fn copy(input: &[u8]) {
    let scratch = Scratch::new();
    let (into, stream) = (scratch.directory("into").0, messages(input).flat_map(framed).collect::<Vec<u8>>());
    let open = |path: &Path| Ok(tree::open_root(path)?);
    accepted(transfer::receive(&mut &stream[..], &into, Some("copy".as_ref()), &open));
    assert!(std::fs::read_dir(into).unwrap().all(|entry| entry.unwrap().file_name() == "copy"));
    scratch.check_that_nothing_escaped();
}

/// Each message is a byte for the call, a byte for the node, and the arguments. Node 2 is the scratch directory.
pub fn fuse(input: &[u8]) {
    let (_scratch, mut files) = (Scratch::new(), Files::new(Vec::new(), Users::One, MIB as u64));
    for message in [&b"\x01\x01scratch\0"[..]].into_iter().chain(messages(input)) {
        let [call, node, arguments @ ..] = message else { continue };
        let head = [
            [0, u32::from(*call)].map(u32::to_ne_bytes).concat(),
            [77, u64::from(*node)].map(u64::to_ne_bytes).concat(),
        ];
        let request = [&head.concat()[..], &[0; 16], arguments].concat();
        let outcome = match files.answer(&request, None) {
            Outcome::Allocation(_) => files.answer(&request, Some(Ok(()))),
            outcome => outcome,
        };
        if let Outcome::Reply(reply) = outcome {
            assert!(reply.len() <= MIB && reply[..4] == (reply.len() as u32).to_ne_bytes() && reply[8] == 77);
        }
    }
}

/// gVisor's trace points, and among them the lines of its log, which start with `strace`.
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
