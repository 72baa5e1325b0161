//! Parses a command line into the script that the shell is to run, with its options and arguments.

use std::ffi::OsString;
use std::path::Path;

use gabion_base::{Error, text};

/// Where the script comes from.
pub enum ScriptSource {
    Text(String),
    File(String),
    Input,
    Prompt,
}

/// What a command line asks of the shell.
pub struct Invocation {
    pub source: ScriptSource,
    /// The arguments for `set`.
    pub options: Vec<String>,
    /// The value of `$0`.
    pub name: String,
    pub arguments: Vec<String>,
    /// The command line named no shell, so its record in the log stands for the script's first command.
    pub is_one_command: bool,
}

/// Quotes `word` for the shell.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

type Words = std::iter::Peekable<std::vec::IntoIter<String>>;

impl Invocation {
    /// Parses the arguments of `sh` or `bash`. Any other command line becomes a script of one command.
    pub fn parse(argv: &[OsString]) -> Result<Self, (u8, Error)> {
        let mut words = argv.iter().map(to_text).collect::<Result<Vec<_>, _>>()?.into_iter().peekable();
        let name = words.next().unwrap_or_default();
        if is_shell(Path::new(&name)) {
            Self::for_shell(name, words)
        } else {
            Self::for_one_command(name, words)
        }
    }

    fn for_one_command(name: String, words: Words) -> Result<Self, (u8, Error)> {
        if name.contains(' ') && !name.contains('/') {
            let error = Error::new(format!("{}: command not found", text::escape(&name)));
            return Err((127, error.fix("give the words apart, or use: sh -c '...'")));
        }
        let script = [name].into_iter().chain(words).map(|word| quoted(&word)).collect::<Vec<_>>().join(" ");
        Ok(Self {
            source: ScriptSource::Text(script),
            options: Vec::new(),
            name: "bash".into(),
            arguments: Vec::new(),
            is_one_command: true,
        })
    }

    fn for_shell(name: String, mut words: Words) -> Result<Self, (u8, Error)> {
        // These are the letters that only a shell's command line has, and `set` does not.
        let mut modes = String::new();
        let mut options = Vec::new();
        while let Some(flag) = words.next_if(|word| word.starts_with('-')) {
            match flag.as_str() {
                "--" | "-" => break,
                "--login" | "--norc" | "--noprofile" => continue,
                _ => {}
            }
            for letter in flag.chars().skip(1) {
                match letter {
                    'c' | 'i' | 'l' | 's' => modes.push(letter),
                    'a' | 'e' | 'f' | 'n' | 'u' | 'v' | 'x' | 'C' | 'E' => options.push(format!("-{letter}")),
                    'o' => options.extend(["-o".to_owned(), quoted(&words.next().unwrap_or_default())]),
                    _ => {
                        let message = format!("the simulated shell has no option {}", text::escape(&flag));
                        return Err((2, Error::new(message)));
                    }
                }
            }
        }
        let operand = if modes.contains('s') { None } else { words.next() };
        let (source, name) = match operand {
            Some(script) if modes.contains('c') => (ScriptSource::Text(script), words.next().unwrap_or(name)),
            Some(file) => (ScriptSource::File(file.clone()), file),
            None if modes.contains('c') => return Err((2, Error::new("-c needs a script after it"))),
            None if modes.contains('i') => (ScriptSource::Prompt, name),
            None => (ScriptSource::Input, name),
        };
        Ok(Self { source, options, name, arguments: words.collect(), is_one_command: false })
    }
}

fn to_text(word: &OsString) -> Result<String, (u8, Error)> {
    let Some(valid) = word.to_str() else {
        let error = Error::new(format!("{} is not UTF-8", text::word(word.as_encoded_bytes())));
        return Err((125, error.fix("use --isolation process")));
    };
    Ok(valid.to_owned())
}

fn is_shell(program: &Path) -> bool {
    let is_system =
        ["", "/bin", "/usr/bin"].iter().any(|directory| program.parent() == Some(directory.as_ref()));
    is_system && (program.ends_with("sh") || program.ends_with("bash"))
}
