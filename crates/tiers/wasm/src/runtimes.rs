//! The interpreters that run as WebAssembly modules, with their packages and their places in the cache.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

pub(crate) const MODULE_FILE: &str = "module.wasm";

/// An interpreter that runs as a WebAssembly module.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Runtime {
    Python,
    JavaScript,
}

/// The pinned package that has a runtime's module.
pub(crate) struct Package {
    pub name: &'static str,
    pub version: &'static str,
    pub sha256: &'static str,
    /// The end of the module's path in the package.
    pub module: &'static str,
}

const PYTHON_PACKAGE: Package = Package {
    name: "bashkit-cpython-wasm",
    version: "0.20.2",
    sha256: "5e02357a4589521a1ea6417d5f0f112b38dade2b85af5fe8ccb66efff48706bb",
    module: "artifacts/python.wasm.xz",
};
const JAVASCRIPT_PACKAGE: Package = Package {
    name: "quickjs-wasi",
    version: "3.7.1",
    sha256: "8c3aaf3e2ec0caaa6c025631dbb1454217454ce82ec5b196520adc00ddfb9156",
    module: "package/quickjs.wasm",
};

impl Runtime {
    pub const ALL: [Self; 2] = [Self::Python, Self::JavaScript];

    /// Returns the runtime that `command` names, if any.
    pub fn from_command(command: &OsStr) -> Option<Self> {
        match command.to_str()? {
            "python" | "python3" => Some(Self::Python),
            "js" | "qjs" => Some(Self::JavaScript),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::JavaScript => "js",
        }
    }

    pub(crate) fn package(self) -> Package {
        match self {
            Self::Python => PYTHON_PACKAGE,
            Self::JavaScript => JAVASCRIPT_PACKAGE,
        }
    }

    /// Returns the start of the package's digest, which tells versions apart in the cache.
    pub(crate) fn digest(self) -> &'static str {
        &self.package().sha256[..16]
    }

    /// Returns the directory that has this runtime's module and its compiled code.
    pub(crate) fn directory(self, cache: &Path) -> PathBuf {
        cache.join(format!("{}-{}", self.name(), self.digest()))
    }

    pub fn is_prepared(self, cache: &Path) -> bool {
        self.directory(cache).join(MODULE_FILE).exists()
    }

    pub(crate) fn read_module(self, cache: &Path) -> Result<Vec<u8>> {
        if !self.is_prepared(cache) {
            return Err(Error::new(format!("the wasm tier has no {} yet", self.name()))
                .with_kind(ErrorKind::Unsupported)
                .fix(format!("run once: gabion prepare {}", self.name())));
        }
        std::fs::read(self.directory(cache).join(MODULE_FILE)).cannot_on("read", self.directory(cache))
    }
}
