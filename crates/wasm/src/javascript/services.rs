//! What the prelude can ask of the host.

use std::path::PathBuf;
use std::time::Duration;

use gabion_light::files::{About, Last, OFlags};
use gabion_light::http::Reply;
use gabion_light::{Stream, block_on};
use rustix::fs::FileType;
use rustix::io::Errno;
use serde_json::{Value, json};
use wasmtime::{Result, bail};
use wasmtime_wasi::I32Exit;

use crate::modules::Instance;

pub enum Answer {
    /// A failure is an object with `errno` or `error`.
    Json(Value),
    Bytes(Vec<u8>),
    Evaluate {
        source: Vec<u8>,
        name: String,
        is_module: bool,
    },
    RunJobs,
}

fn describe(about: About) -> Value {
    let kind = match about.kind {
        FileType::Directory => "directory",
        FileType::RegularFile => "file",
        FileType::Symlink => "link",
        _ => "other",
    };
    json!({ "kind": kind, "size": about.size, "mode": about.kind.as_raw_mode() | about.mode, "mtimeMs": about.modified.0 / 1_000_000 })
}

pub fn serve(instance: &Instance, name: &str, details: &Value, bytes: Vec<u8>) -> Result<Answer> {
    let (process, text) = (&instance.process, |index: usize| details[index].as_str().unwrap_or_default());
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
            block_on(process.write(if details[0] == 2 { Stream::Stderr } else { Stream::Stdout }, &bytes))?
                .map(|()| Value::Null)?
        }
        "sleep" => {
            let sleep =
                async { tokio::time::sleep(Duration::from_millis(details[0].as_u64().unwrap_or(0))).await };
            block_on(process.unless_ended(sleep))?.map(|()| Value::Null)?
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
        _ => match process.note(on_files(instance, name, details, &bytes)) {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => bail!("the host has no service `{name}`"),
            Err(errno) => {
                json!({ "errno": errno.raw_os_error(), "error": gabion_base::Error::cannot("", &std::io::Error::from(errno)).message.rsplit(": ").next() })
            }
        },
    };
    process.check()?;
    Ok(Answer::Json(answer))
}

fn on_files(instance: &Instance, name: &str, details: &Value, bytes: &[u8]) -> Result<Option<Answer>, Errno> {
    let (files, [path, other]) = (
        instance.process.files(),
        [0, 1].map(|index| PathBuf::from(details[index].as_str().unwrap_or_default())),
    );
    let is_recursive = details[1] == true;
    if path.as_os_str().is_empty() {
        return Err(Errno::NOENT);
    }
    let done = match name {
        "create" => files.open(&path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).map(drop),
        "read" => {
            return files
                .read(&path, instance.process.sandbox.brief.memory)
                .map(|bytes| Some(Answer::Bytes(bytes)));
        }
        "stat" => return files.about(&path, Last::Follow).map(|about| Some(Answer::Json(describe(about)))),
        "lstat" => return files.about(&path, Last::Itself).map(|about| Some(Answer::Json(describe(about)))),
        "readlink" => {
            return files
                .link_target(&path)
                .map(|target| Some(Answer::Json(target.to_string_lossy().into())));
        }
        "realpath" => {
            return files
                .real_path(&path, Last::Follow)
                .map(|(path, _)| Some(Answer::Json(path.to_string_lossy().into())));
        }
        "scandir" => {
            let entries = files
                .list(&path)?
                .into_iter()
                .map(|(name, about)| json!([name.to_string_lossy(), describe(about)]));
            return Ok(Some(Answer::Json(entries.collect())));
        }
        "write" => files.write(&path, bytes),
        "append" => files.append(&path, bytes),
        "mkdir" if is_recursive => files.make_directories(&path),
        "mkdir" => files.make_directory(&path),
        "rm" if is_recursive => files.remove_all(&path),
        "rm" => files.remove_file(&path),
        "rmdir" => files.remove_directory(&path),
        "rename" => files.rename(&path, &other),
        "copyfile" => files.copy(&path, &other),
        "symlink" => files.make_symlink(&other, &path),
        "chmod" => files.set_mode(&path, details[1].as_u64().unwrap_or(0) as u32),
        _ => return Ok(None),
    };
    done.map(|()| Some(Answer::Json(Value::Null)))
}
