//! What a command line asks of the shell.

use std::ffi::OsString;
use std::path::Path;

use gabion_base::{Error, text};

pub enum Source {
    Text(String),
    File(String),
    Input,
    Prompt,
}

pub struct Invocation {
    pub source: Source,
    /// For `set`.
    pub options: Vec<String>,
    /// `$0`.
    pub name: String,
    pub arguments: Vec<String>,
    /// The command line named no shell, so its record is that of the script's first command.
    pub is_one_command: bool,
}

pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

impl Invocation {
    pub fn parse(argv: &[OsString]) -> Result<Self, (u8, Error)> {
        let as_text = |word: &OsString| {
            let refusal = || Error::new(format!("{} is not UTF-8", text::word(word.as_encoded_bytes())));
            word.to_str().map(str::to_owned).ok_or_else(|| (125, refusal().fix("use --isolation process")))
        };
        let mut words = argv.iter().map(as_text).collect::<Result<Vec<_>, _>>()?.into_iter().peekable();
        let name = words.next().unwrap_or_default();
        let is_system =
            ["", "/bin", "/usr/bin"].iter().any(|place| Path::new(&name).parent() == Some(place.as_ref()));
        if !is_system || !["sh", "bash"].iter().any(|shell| Path::new(&name).ends_with(shell)) {
            if name.contains(' ') && !name.contains('/') {
                let error = Error::new(format!("{}: command not found", text::escape(&name)));
                return Err((127, error.fix("give the words apart, or use: sh -c '...'")));
            }
            let script =
                [name].into_iter().chain(words).map(|word| quoted(&word)).collect::<Vec<_>>().join(" ");
            let (options, arguments) = Default::default();
            return Ok(Self {
                source: Source::Text(script),
                options,
                name: "bash".into(),
                arguments,
                is_one_command: true,
            });
        }
        let (mut letters, mut options) = (String::new(), Vec::new());
        while let Some(flag) =
            words.next_if(|word| word.starts_with('-')).filter(|flag| flag != "--" && flag != "-")
        {
            if ["--login", "--norc", "--noprofile"].contains(&flag.as_str()) {
                continue;
            }
            for letter in flag.chars().skip(1) {
                match letter {
                    'c' | 'i' | 'l' | 's' => letters.push(letter),
                    'a' | 'e' | 'f' | 'n' | 'u' | 'v' | 'x' | 'C' | 'E' => options.push(format!("-{letter}")),
                    'o' => options.extend(["-o".to_owned(), quoted(&words.next().unwrap_or_default())]),
                    _ => {
                        return Err((
                            2,
                            Error::new(format!("the simulated shell has no option {}", text::escape(&flag))),
                        ));
                    }
                }
            }
        }
        let (source, name) = match (letters.contains('c'), words.next_if(|_| !letters.contains('s'))) {
            (true, Some(script)) => (Source::Text(script), words.next().unwrap_or(name)),
            (true, None) => return Err((2, Error::new("-c needs a script after it"))),
            (false, Some(file)) => (Source::File(file.clone()), file),
            (false, None) => (if letters.contains('i') { Source::Prompt } else { Source::Input }, name),
        };
        Ok(Self { source, options, name, arguments: words.collect(), is_one_command: false })
    }
}
