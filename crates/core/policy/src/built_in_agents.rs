//! The agents' profiles that come with Gabion. Their texts are in this crate's `agents/`.

/// A profile that comes with Gabion.
pub struct BuiltInAgent {
    pub name: &'static str,
    /// The agent's program. It is repeated here because every run asks for it, and should not have to parse
    /// the profile.
    pub command: &'static str,
    pub(crate) text: &'static str,
}

pub const BUILT_IN_AGENTS: [BuiltInAgent; 5] = [
    BuiltInAgent { name: "claude", command: "claude", text: include_str!("../agents/claude.toml") },
    BuiltInAgent { name: "codex", command: "codex", text: include_str!("../agents/codex.toml") },
    BuiltInAgent { name: "copilot", command: "copilot", text: include_str!("../agents/copilot.toml") },
    BuiltInAgent { name: "gemini", command: "gemini", text: include_str!("../agents/gemini.toml") },
    BuiltInAgent { name: "kiro", command: "kiro-cli", text: include_str!("../agents/kiro.toml") },
];
