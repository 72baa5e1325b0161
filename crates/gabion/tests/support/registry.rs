//! Debian's `docker-registry`.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use super::{World, wait_until};

pub struct RealRegistry {
    child: Child,
    pub address: String,
}

impl RealRegistry {
    /// `more` are further settings, after those of `http`.
    pub fn start(world: &World, more: &str) -> Self {
        Self::start_at(
            world,
            &TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap().to_string(),
            more,
        )
    }

    pub fn start_at(world: &World, address: &str, more: &str) -> Self {
        let storage = world.path("~/registry").display().to_string();
        world.write("~/registry.yml", format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: {storage}}}}}\nhttp:\n  addr: {address}\n{more}"));
        let mut serve = world.command("docker-registry");
        let child = serve
            .args(["serve", "../registry.yml"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        wait_until("the registry listens", || TcpStream::connect(address).is_ok());
        Self { child, address: address.to_owned() }
    }
}

impl Drop for RealRegistry {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
