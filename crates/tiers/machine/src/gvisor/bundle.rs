//! Builds the OCI runtime configuration that tells runsc what to run, and what to mount for it.

use std::path::Path;

use gabion_jail::NESTED_ROOT;
use serde_json::{Value, json};

use super::{GUEST, PROGRAM};
use crate::config::RelayConfig;

const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_ADMIN NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_PTRACE";

/// Returns the contents of the bundle's `config.json`.
pub(super) fn runtime_config(config: &RelayConfig) -> Value {
    let capabilities: Vec<String> = CAPABILITIES.split(' ').map(|name| format!("CAP_{name}")).collect();
    let mounts = mounts(config);
    let mut namespaces = Vec::from(["pid", "mount", "ipc", "uts"].map(|kind| json!({ "type": kind })));
    namespaces.push(json!({ "type": "network", "path": "/proc/1/ns/net" }));
    let max_descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    json!({
        "ociVersion": "1.0.2",
        "root": { "path": NESTED_ROOT, "readonly": !config.mounts.is_root_writable },
        "hostname": "gabion",
        "process": {
            "args": [GUEST],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
            "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": max_descriptors, "hard": max_descriptors }],
        },
        "mounts": mounts,
        "linux": { "namespaces": namespaces },
    })
}

fn mounts(config: &RelayConfig) -> Vec<Value> {
    let bind_from_view = |path: &str, is_writable| bind(&format!("{NESTED_ROOT}{path}"), path, is_writable);
    let shared_memory_options = ["mode=1777".to_owned(), format!("size={}", config.setup.memory)];
    let mut mounts = vec![
        json!({ "type": "proc", "destination": "/proc" }),
        json!({ "type": "tmpfs", "destination": "/dev/shm", "options": shared_memory_options }),
        bind(PROGRAM, GUEST, false),
    ];
    // `/tmp` always gets a mount, because runsc would otherwise keep the files of an empty one in its own memory.
    let has_tmp =
        Path::new(NESTED_ROOT).join("tmp").symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    if has_tmp && config.mounts.below.iter().all(|(path, _)| path != "/tmp") {
        mounts.push(bind_from_view("/tmp", config.mounts.is_root_writable));
    }
    for (path, is_writable) in &config.mounts.below {
        mounts.push(bind_from_view(path, *is_writable));
    }
    for path in &config.mounts.in_devices {
        mounts.push(bind_from_view(path, true));
    }
    mounts
}

fn bind(source: &str, destination: &str, is_writable: bool) -> Value {
    let mode = if is_writable { "rw" } else { "ro" };
    json!({ "type": "bind", "source": source, "destination": destination, "options": ["rbind", mode] })
}
