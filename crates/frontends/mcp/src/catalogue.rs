//! The list of tools. Their names and parameters are a public interface.
//!
//! Their schemas use only `type`, `properties`, `required`, `items`, `enum` and `description`, since some clients refuse
//! references, unions and formats.

use gabion_policy::Settings;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// A call of a tool, with its arguments. Each variant has an entry in [`TOOLS`], which describes it to the model.
#[derive(Deserialize)]
#[serde(tag = "name", content = "arguments", rename_all = "snake_case", deny_unknown_fields)]
pub enum Call {
    CreateSandbox {
        snapshot: Option<String>,
        deny: Option<Vec<String>>,
    },
    ListSandboxes {},
    RunCommand {
        sandbox: String,
        command: String,
        directory: Option<String>,
        timeout_seconds: Option<u32>,
        background: Option<bool>,
    },
    RunCode {
        sandbox: String,
        language: Language,
        code: String,
        timeout_seconds: Option<u32>,
    },
    ReadFile {
        sandbox: String,
        path: String,
        offset: Option<u32>,
        limit: Option<u32>,
    },
    WriteFile {
        sandbox: String,
        path: String,
        content: String,
    },
    EditFile {
        sandbox: String,
        path: String,
        old_text: String,
        new_text: String,
        replace_all: Option<bool>,
    },
    Diff {
        sandbox: String,
        path: Option<String>,
    },
    Apply {
        sandbox: String,
    },
    Snapshot {
        sandbox: String,
    },
    Rollback {
        sandbox: String,
        snapshot: String,
    },
    Fork {
        sandbox: String,
    },
    ReadLog {
        sandbox: String,
        types: Option<Vec<String>>,
        limit: Option<u32>,
    },
    RemoveSandbox {
        sandbox: String,
    },
    BrowserOpen {
        sandbox: String,
        url: String,
    },
    BrowserClick {
        sandbox: String,
        selector: String,
    },
    BrowserType {
        sandbox: String,
        selector: String,
        text: String,
        submit: Option<bool>,
    },
    BrowserRead {
        sandbox: String,
        selector: Option<String>,
    },
    BrowserScreenshot {
        sandbox: String,
    },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Javascript,
    Bash,
}

#[derive(Clone, Copy)]
enum ParameterType {
    Text,
    Integer,
    Boolean,
    TextList,
    OneOf(&'static [&'static str]),
}

/// A parameter's name, type and description. The name of an optional parameter ends in `?`.
type Parameter = (&'static str, ParameterType, &'static str);

/// A tool's name, effect, description and parameters.
type Tool = (&'static str, Effect, &'static str, &'static [Parameter]);

/// What a tool does to its sandbox or the project. Clients get it as hints in the tool's annotations.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Reads,
    Adds,
    Destroys,
}

use Effect::{Adds, Destroys, Reads};
use ParameterType::{Boolean, Integer, OneOf, Text, TextList};

const SANDBOX: Parameter = ("sandbox", Text, "The sandbox's name, from create_sandbox");
const PATH: Parameter = ("path", Text, "Absolute, or from the sandbox's working directory");
const TIMEOUT: Parameter =
    ("timeout_seconds?", Integer, "Ends it and all that it started; 300 unless given, at most 86400");
const SELECTOR: Parameter = ("selector", Text, "CSS, or text=WORDS; browser_read lists them");

#[rustfmt::skip]
const TOOLS: [Tool; 19] = [
    ("create_sandbox", Adds, "Makes a sandbox, and returns its name on the first line. Its network, files and limits are set by the user, and cannot be widened from here.", &[
        ("snapshot?", Text, "Start with the files of this snapshot"),
        ("deny?", TextList, "Hosts that it may not reach even so, such as example.com or *.example.com"),
    ]),
    ("list_sandboxes", Reads, "Lists the sandboxes that these tools can use, one a line.", &[]),
    ("run_command", Adds, "Runs a shell command in a sandbox, with no input, and returns its output and exit status. Files last between commands.", &[
        SANDBOX, ("command", Text, "For bash, or for sh where there is none"), ("directory?", Text, "Where it starts"), TIMEOUT,
        ("background?", Boolean, "Return at once and leave it running, as for a server; read_log has its output"),
    ]),
    ("run_code", Adds, "Runs a program's source in a sandbox, and returns its output and exit status. Each call is a new process, so print what you want to see.", &[
        SANDBOX, ("language", OneOf(&["python", "javascript", "bash"]), "Its interpreter has to be in the sandbox"),
        ("code", Text, "Up to 100,000 bytes"), TIMEOUT,
    ]),
    ("read_file", Reads, "Reads a text file in a sandbox, as much as fits in one reply.", &[
        SANDBOX, PATH, ("offset?", Integer, "The first line, counting from 1"), ("limit?", Integer, "How many lines"),
    ]),
    ("write_file", Adds, "Writes a text file in a sandbox, replacing any that is there and making its directories.", &[
        SANDBOX, PATH, ("content", Text, "The whole of it"),
    ]),
    ("edit_file", Adds, "Replaces exact text in a file in a sandbox.", &[
        SANDBOX, PATH, ("old_text", Text, "It has to occur once, unless replace_all is set"), ("new_text", Text, "What takes its place"),
        ("replace_all?", Boolean, "Replace it wherever it occurs"),
    ]),
    ("diff", Reads, "Shows the files that a sandbox has changed, as a patch.", &[SANDBOX, ("path?", Text, "Only this file or directory")]),
    ("apply", Destroys, "Brings a sandbox's changes into the user's real project. Hooks and settings files stay held back for the user.", &[SANDBOX]),
    ("snapshot", Adds, "Saves a sandbox's files, and returns the snapshot's name on the first line.", &[SANDBOX]),
    ("rollback", Destroys, "Throws a sandbox's files and processes away for those of a snapshot.", &[SANDBOX, ("snapshot", Text, "From the tool snapshot")]),
    ("fork", Adds, "Makes a new sandbox with a copy of this one's files, and returns its name on the first line.", &[SANDBOX]),
    ("read_log", Reads, "Reads the latest records of a sandbox's audit trail: programs, output, files, connections and limits.", &[
        SANDBOX, ("types?", TextList, "Only these, such as exec, output, file, connect or limit"), ("limit?", Integer, "How many records; 100 unless given, at most 1000"),
    ]),
    ("remove_sandbox", Destroys, "Ends a sandbox, and throws away its files with any changes that were not applied.", &[SANDBOX]),
    ("browser_open", Adds, "Opens an address in the sandbox's browser, which obeys its network rules.", &[SANDBOX, ("url", Text, "localhost is the sandbox itself")]),
    ("browser_click", Adds, "Clicks an element of the browser's page.", &[SANDBOX, SELECTOR]),
    ("browser_type", Adds, "Types into a field of the browser's page.", &[SANDBOX, SELECTOR, ("text", Text, "What to type"), ("submit?", Boolean, "Press Enter afterwards")]),
    ("browser_read", Reads, "Returns the text of the browser's page, with its links, buttons and fields.", &[SANDBOX, ("selector?", Text, "Only this element")]),
    ("browser_screenshot", Reads, "Returns a picture of the browser's page.", &[SANDBOX]),
];

/// Returns the JSON Schema of a tool's arguments.
fn schema(parameters: &[Parameter]) -> Value {
    let mut properties = Map::new();
    let mut required = Vec::new();
    for (name, kind, description) in parameters {
        let mut property = match kind {
            Text => json!({ "type": "string" }),
            Integer => json!({ "type": "integer" }),
            Boolean => json!({ "type": "boolean" }),
            TextList => json!({ "type": "array", "items": { "type": "string" } }),
            OneOf(choices) => json!({ "type": "string", "enum": choices }),
        };
        property["description"] = (*description).into();
        properties.insert(name.trim_end_matches('?').to_owned(), property);
        if !name.ends_with('?') {
            required.push(name);
        }
    }
    json!({ "type": "object", "properties": properties, "required": required })
}

/// Decides which tools are offered, and what the model is told about its sandboxes.
#[derive(Clone)]
pub struct ToolOptions {
    pub may_apply: bool,
    pub has_browser: bool,
    /// The user's own sandboxes that the model may use.
    pub user_sandboxes: Vec<String>,
    /// The settings that new sandboxes get.
    pub settings: Settings,
}

impl ToolOptions {
    /// Whether an image of that name has `gabion-browser`.
    pub fn is_workstation(image: &str) -> bool {
        image.contains("workstation")
    }

    pub(crate) fn offers(&self, tool: &str) -> bool {
        TOOLS.iter().any(|(name, ..)| *name == tool)
            && (tool != "apply" || self.may_apply)
            && (!tool.starts_with("browser_") || self.has_browser)
    }

    /// Returns the offered tools as the array that `tools/list` replies with.
    pub(crate) fn tools(&self) -> Value {
        let describe = |(name, effect, description, parameters): &Tool| {
            let annotations =
                json!({ "readOnlyHint": *effect == Reads, "destructiveHint": *effect == Destroys });
            json!({ "name": name, "description": description, "inputSchema": schema(parameters), "annotations": annotations })
        };
        TOOLS.iter().filter(|(name, ..)| self.offers(name)).map(describe).collect()
    }
}
