//! The services that the prelude can ask of the host, through `host(name, json, bytes)`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_light::files::{FileInfo, Files, FinalLink, OFlags};
use gabion_light::http::Reply;
use gabion_light::{Stream, block_on};
use rustix::fs::FileType;
use rustix::io::Errno;
use serde_json::{Value, json};
use wasmtime::{Result, bail};
use wasmtime_wasi::I32Exit;

use crate::wasi::Instance;

/// What a service returns to the prelude, or asks the engine to do for it.
pub enum Answer {
    /// A value in JSON. A failure is an object with `errno` or `error`.
    Json(Value),
    Bytes(Vec<u8>),
    Evaluate {
        source: Vec<u8>,
        name: String,
        is_module: bool,
    },
    RunJobs,
}

fn describe(info: FileInfo) -> Value {
    let kind = match info.kind {
        FileType::Directory => "directory",
        FileType::RegularFile => "file",
        FileType::Symlink => "link",
        _ => "other",
    };
    json!({ "kind": kind, "size": info.size, "mode": info.kind.as_raw_mode() | info.mode, "mtimeMs": info.modified.0 / 1_000_000 })
}

/// Carries out the service `name`. `details` is an array of its arguments.
pub fn serve(instance: &Instance, name: &str, details: &Value, bytes: Vec<u8>) -> Result<Answer> {
    let process = &instance.process;
    let text = |index: usize| details[index].as_str().unwrap_or_default();
    let lossy =
        |words: &[std::ffi::OsString]| words.iter().map(|word| word.to_string_lossy()).collect::<Value>();
    let answer = match name {
        "start" => {
            json!({ "argv": lossy(&instance.argv), "variables": lossy(&instance.environment), "directory": instance.directory.to_string_lossy() })
        }
        "exit" => return Err(I32Exit(details[0].as_i64().unwrap_or(1) as i32).into()),
        "evaluate" => {
            return Ok(Answer::Evaluate {
                source: bytes,
                name: text(0).to_owned(),
                is_module: details[1] == true,
            });
        }
        "run-jobs" => return Ok(Answer::RunJobs),
        "encode" => return Ok(Answer::Bytes(text(0).into())),
        "decode" => String::from_utf8_lossy(&bytes).into(),
        "input" => return Ok(Answer::Bytes(block_on(process.read_until(None))??)),
        "output" => {
            let stream = if details[0] == 2 { Stream::Stderr } else { Stream::Stdout };
            block_on(process.write(stream, &bytes))??;
            Value::Null
        }
        "sleep" => {
            let sleep =
                async { tokio::time::sleep(Duration::from_millis(details[0].as_u64().unwrap_or(0))).await };
            block_on(process.unless_ended(sleep))??;
            Value::Null
        }
        // The reply's head is a line of JSON before its body.
        "fetch" => {
            let headers: Vec<(String, String)> =
                serde_json::from_value(details[2].clone()).unwrap_or_default();
            match block_on(process.unless_ended(process.fetch(text(0), text(1), &headers, bytes)))?? {
                Ok(Reply { status, headers, body }) => {
                    return Ok(Answer::Bytes(
                        [format!("{}\n", json!([status, headers])).into(), body].concat(),
                    ));
                }
                Err(failure) => json!({ "error": failure.to_string() }),
            }
        }
        _ => match process.end_if_too_large(serve_file(instance, name, details, &bytes)) {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => bail!("the host has no service `{name}`"),
            Err(errno) => {
                let error = gabion_base::Error::cannot("", &std::io::Error::from(errno));
                json!({ "errno": errno.raw_os_error(), "error": error.message.rsplit(": ").next() })
            }
        },
    };
    process.check_running()?;
    Ok(Answer::Json(answer))
}

/// Carries out a service on a file. Returns `None` if there is no such service.
fn serve_file(
    instance: &Instance,
    name: &str,
    details: &Value,
    bytes: &[u8],
) -> Result<Option<Answer>, Errno> {
    let files = instance.process.files();
    let path = PathBuf::from(details[0].as_str().unwrap_or_default());
    if path.as_os_str().is_empty() {
        return Err(Errno::NOENT);
    }
    let value = match name {
        "read" => return Ok(Some(Answer::Bytes(files.read(&path, instance.process.sandbox.config.memory)?))),
        "stat" => describe(files.stat(&path, FinalLink::Follow)?),
        "lstat" => describe(files.stat(&path, FinalLink::NoFollow)?),
        "readlink" => files.link_target(&path)?.to_string_lossy().into(),
        "realpath" => files.real_path(&path, FinalLink::Follow)?.0.to_string_lossy().into(),
        "scandir" => files
            .list(&path)?
            .into_iter()
            .map(|(name, info)| json!([name.to_string_lossy(), describe(info)]))
            .collect(),
        _ => return change_file(files, name, &path, &details[1], bytes),
    };
    Ok(Some(Answer::Json(value)))
}

/// Carries out a service that changes a file. `argument` is a second path, a mode, or whether to recurse.
fn change_file(
    files: &Files,
    name: &str,
    path: &Path,
    argument: &Value,
    bytes: &[u8],
) -> Result<Option<Answer>, Errno> {
    let other = Path::new(argument.as_str().unwrap_or_default());
    let is_recursive = *argument == true;
    match name {
        "create" => {
            files.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        }
        "write" => files.write(path, bytes)?,
        "append" => files.append(path, bytes)?,
        "mkdir" if is_recursive => files.make_directories(path)?,
        "mkdir" => files.make_directory(path)?,
        "rm" if is_recursive => files.remove_all(path)?,
        "rm" => files.remove_file(path)?,
        "rmdir" => files.remove_directory(path)?,
        "rename" => files.rename(path, other)?,
        "copyfile" => files.copy(path, other)?,
        "symlink" => files.make_symlink(other, path)?,
        "chmod" => files.set_mode(path, argument.as_u64().unwrap_or(0) as u32)?,
        _ => return Ok(None),
    }
    Ok(Some(Answer::Json(Value::Null)))
}
