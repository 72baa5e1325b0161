//! Parses the values of `--allow` and `--deny`. Each is a rule on connections, a rule on requests, or a preset.

use std::fmt;

use gabion_base::{Error, Result, text};

use crate::built_in_agents::BUILT_IN_AGENTS;
use crate::request::RequestRule;
use crate::rule::Rule;

/// A rule as the user wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetworkRule {
    /// A rule on connections.
    Rule(Rule),
    /// A rule on HTTP requests.
    Request(RequestRule),
    Preset(Preset),
    /// The hosts of a built-in agent.
    Agent(&'static str),
}

/// A package manager or a service, whose hosts are read from its own settings on this machine or in the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    Apk,
    Apt,
    Cargo,
    Composer,
    Conda,
    Dnf,
    GitHub,
    Go,
    Gradle,
    HuggingFace,
    Maven,
    Npm,
    NuGet,
    Pip,
    RubyGems,
    Yarn,
}

impl Preset {
    pub const ALL: [Self; 16] = [
        Self::Apk,
        Self::Apt,
        Self::Cargo,
        Self::Composer,
        Self::Conda,
        Self::Dnf,
        Self::GitHub,
        Self::Go,
        Self::Gradle,
        Self::HuggingFace,
        Self::Maven,
        Self::Npm,
        Self::NuGet,
        Self::Pip,
        Self::RubyGems,
        Self::Yarn,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Apk => "@apk",
            Self::Apt => "@apt",
            Self::Cargo => "@cargo",
            Self::Composer => "@composer",
            Self::Conda => "@conda",
            Self::Dnf => "@dnf",
            Self::GitHub => "@github",
            Self::Go => "@go",
            Self::Gradle => "@gradle",
            Self::HuggingFace => "@huggingface",
            Self::Maven => "@maven",
            Self::Npm => "@npm",
            Self::NuGet => "@nuget",
            Self::Pip => "@pip",
            Self::RubyGems => "@rubygems",
            Self::Yarn => "@yarn",
        }
    }
}

impl NetworkRule {
    /// Parses a value of `--allow` or `--deny`.
    pub fn parse(rule: &str) -> Result<Self> {
        if rule.starts_with('@') {
            return Self::parse_preset(rule);
        }
        if let Some((start, rest)) = rule.split_once("://") {
            return Err(url_error(start, rest));
        }
        if RequestRule::looks_like_one(rule) {
            let forms = "write [METHOD] HOST[:PORT][/PATH], git-fetch HOST[/REPOSITORY] or git-push HOST/REPOSITORY [BRANCH]";
            return RequestRule::parse(rule)
                .map(Self::Request)
                .map_err(|reason| invalid_rule(rule, &reason).fix(forms));
        }
        let forms = "write HOST[:PORT], *.HOST[:PORT], an address, a range such as 10.1.0.0/16, or a preset such as @npm";
        Rule::parse(rule).map(Self::Rule).map_err(|reason| invalid_rule(rule, &reason).fix(forms))
    }

    /// Parses `@NAME`, which names a built-in agent or a [`Preset`].
    fn parse_preset(rule: &str) -> Result<Self> {
        if let Some(agent) = BUILT_IN_AGENTS.iter().find(|agent| agent.name.eq_ignore_ascii_case(&rule[1..]))
        {
            return Ok(Self::Agent(agent.name));
        }
        if let Some(preset) = Preset::ALL.into_iter().find(|preset| preset.name().eq_ignore_ascii_case(rule))
        {
            return Ok(Self::Preset(preset));
        }
        let presets = Preset::ALL.map(Preset::name).join(", ");
        let agents = BUILT_IN_AGENTS.map(|agent| format!("@{}", agent.name)).join(", ");
        Err(invalid_rule(rule, "there is no such preset").fix(format!("use one of {presets}, {agents}")))
    }
}

fn invalid_rule(rule: &str, reason: &str) -> Error {
    Error::new(format!("`{}` is not a network rule: {reason}", text::escape(rule)))
}

/// Returns the error for a rule that was written as a URL, given the text before and after its `://`.
fn url_error(start: &str, rest: &str) -> Error {
    let authority = rest.split(['/', '?', '#', ' ']).next().unwrap_or(rest);
    let tail = &rest[authority.len()..];
    // The URL's login may be a token, so the error leaves it out.
    let host = text::escape(authority.rsplit('@').next().unwrap_or(authority));
    let shown = format!("{}://{host}{}", text::escape(start), text::escape(tail));
    let fix = match start.rsplit_once(' ') {
        Some((action, _)) => {
            format!("leave out the scheme: {}", text::word(format!("{action} {host}{tail}")))
        }
        None => format!("give the host alone: {host}, or with a path: {host}/PATH/**"),
    };
    Error::new(format!("`{shown}` is not a network rule: it is a URL")).fix(fix)
}

impl fmt::Display for NetworkRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(formatter),
            Self::Request(rule) => rule.fmt(formatter),
            Self::Agent(name) => write!(formatter, "@{name}"),
            Self::Preset(preset) => formatter.write_str(preset.name()),
        }
    }
}
