//! Builds the walls that the kernel enforces, from a plain-data [`Plan`]: namespaces, mounts, Landlock,
//! seccomp and cgroups.
//!
//! Start with [`Jail`], which is the host's handle on a jail. `launch/child.rs` has the steps that build the
//! walls, and says why each comes where it does. The crate is synchronous, and all of its `unsafe` is in
//! [`sys`].

pub mod bare;
pub mod cgroup;
mod file_identity;
mod filesystem;
mod id_maps;
mod identity;
mod landlock;
mod launch;
mod mask;
pub mod mount_table;
mod netlink;
pub mod network;
pub mod obstacles;
mod plan;
mod privileges;
pub mod seccomp;
#[allow(unsafe_code)]
pub mod sys;
pub mod tracee;
mod unmap;
mod user_namespace;

pub use self::landlock::Grant;
pub use file_identity::FileIdentity;
pub use filesystem::{GENERATED_FILE_TIME, OverlayHandle, drop_lookup_cache};
pub use gabion_base::ids::Ids;
pub use identity::{Identity, become_root, image_id_map};
pub use launch::{Enforced, Jail, Walls, set_limits};
pub use mask::write_mask;
pub use plan::{
    Content, DEVICE_LINKS, Entry, HostChanges, HostSource, Layer, MaskEntry, MaskKind, MountOrigin,
    NESTED_ROOT, Overlay, Plan, Upper,
};
pub use privileges::{Confinement, Kernel, Users};
pub use unmap::CodeUnmapper;
pub use user_namespace::enter_user_namespace;
