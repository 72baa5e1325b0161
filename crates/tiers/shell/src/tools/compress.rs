//! The tools `gzip` and `bzip2`, under each of their names.

use std::io::{self, Read};

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::FinalLink;
use rustix::fs::FileType;

use super::{Tool, ToolCall, ToolResult};

/// A format of compression.
#[derive(Clone, Copy)]
pub enum Format {
    Gzip,
    Bzip2,
}

impl Format {
    /// Recognizes the format of `content` by its first bytes.
    pub fn detect(content: &[u8]) -> Option<Self> {
        match content {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    pub fn compress(self, content: &[u8]) -> io::Result<Vec<u8>> {
        let mut compressed = Vec::new();
        match self {
            Self::Gzip => flate2::read::GzEncoder::new(content, flate2::Compression::default())
                .read_to_end(&mut compressed),
            Self::Bzip2 => {
                bzip2::read::BzEncoder::new(content, bzip2::Compression::best()).read_to_end(&mut compressed)
            }
        }?;
        Ok(compressed)
    }

    /// Decompresses, and fails once the content reaches `limit` bytes.
    pub fn decompress(self, compressed: &[u8], limit: u64) -> io::Result<Vec<u8>> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(compressed)),
            Self::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(compressed)),
        };
        let mut content = Vec::new();
        if decoder.take(limit).read_to_end(&mut content)? as u64 == limit {
            return Err(io::Error::other("its content does not fit in --memory"));
        }
        Ok(content)
    }
}

/// Compress or decompress files
#[derive(Parser)]
#[command(args_override_self = true)]
pub struct Compress {
    #[arg(short = 'c', long)]
    stdout: bool,
    #[arg(short, long)]
    decompress: bool,
    #[arg(short, long)]
    keep: bool,
    #[arg(short, long)]
    force: bool,
    #[arg(short, long)]
    test: bool,
    files: Vec<String>,
}

impl Compress {
    async fn convert(&self, call: &mut ToolCall<'_>, typed: &str) -> Result<(), String> {
        let (format, extension) =
            if call.name.starts_with('b') { (Format::Bzip2, ".bz2") } else { (Format::Gzip, ".gz") };
        let content = call.read(typed).await?;
        let converted = if self.decompress {
            format.decompress(&content, call.process.sandbox.config.memory)
        } else {
            format.compress(&content)
        };
        let converted = converted.map_err(|cause| format!("{typed}: {cause}"))?;
        if self.test {
            return Ok(());
        }
        if self.stdout || typed == "-" {
            return call.write("-", &converted).await;
        }
        let target = match (self.decompress, typed.strip_suffix(extension)) {
            (true, Some(stem)) => stem.to_owned(),
            (false, None) => format!("{typed}{extension}"),
            _ => return Err(format!("{typed}: only a compressed file's name ends in {extension}")),
        };
        let info = call.on_file(typed, |files, path| files.stat(path, FinalLink::NoFollow))?;
        if info.kind != FileType::RegularFile {
            return Err(format!("{typed} is not a regular file"));
        }
        if call.on_file(&target, |files, path| files.stat(path, FinalLink::NoFollow)).is_ok() {
            if !self.force {
                return Err(format!("{target} already exists"));
            }
            call.on_file(&target, |files, path| files.remove_file(path))?;
        }
        call.on_file(&target, |files, path| {
            files.write(path, &converted)?;
            files.set_mode(path, info.mode)?;
            files.set_modified(path, FinalLink::NoFollow, info.modified)
        })?;
        if self.keep { Ok(()) } else { call.on_file(typed, |files, path| files.remove_file(path)) }
    }
}

#[async_trait]
impl Tool for Compress {
    const USAGE_STATUS: i32 = 1;

    async fn run(mut self, call: &mut ToolCall<'_>) -> ToolResult {
        self.stdout |= call.name.ends_with("cat");
        self.decompress |= self.test || call.name.ends_with("cat") || call.name.contains("unzip");
        if self.files.is_empty() {
            self.files.push("-".to_owned());
        }
        for typed in &self.files {
            let converted = self.convert(call, typed).await;
            call.ok_or_report(converted);
        }
        Ok(call.status(1))
    }
}
