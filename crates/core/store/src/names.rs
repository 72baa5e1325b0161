//! Generates names for sandboxes, and checks the names of sandboxes and snapshots.

use gabion_base::{Error, Result, text};

const ADJECTIVES: &str = "able agile amber ample bold brave bright brisk calm candid civil clear clever cosy crisp \
    dapper deft eager early easy fair fancy fine firm fleet fond frank fresh gentle glad grand hale handy hardy \
    honest humble jolly keen kind lively loyal lucid lucky mellow merry mild neat nimble noble plucky polite proud \
    quick quiet ready shy sleek snug spry steady sunny swift tidy witty";
const ANIMALS: &str = "badger beaver bison camel cobra crane dingo dove eagle egret falcon ferret finch gecko \
    goose grouse hare hawk heron hyena ibex ibis jackal koala lark lemur llama lynx magpie marten mink mole moose \
    newt ocelot orca osprey otter owl panda parrot plover puffin quail rabbit raven robin salmon seal shrew sloth \
    stoat stork swan tapir tern tiger toad trout turtle vole walrus wren zebra";

/// Returns an adjective and an animal. Later attempts add a number, for a store that has most of them.
pub(crate) fn generate(attempt: u32) -> String {
    let mut random = [0; 4];
    let _ = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE);
    let pick = |words: &'static str, byte: u8| words.split(' ').cycle().nth(byte.into()).unwrap_or_default();
    let name = format!("{}-{}", pick(ADJECTIVES, random[0]), pick(ANIMALS, random[1]));
    if attempt < 3 { name } else { format!("{name}-{}", u16::from_ne_bytes([random[2], random[3]])) }
}

/// Checks a sandbox's name. The name is also a host name and a file name, so it must never be a path.
pub fn check_name(name: &str) -> Result<()> {
    check(name, "sandbox")
}

pub(crate) fn check(name: &str, kind: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && name.len() <= 63 && name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(Error::new(format!("`{}` is not a {kind} name", text::escape(name)))
        .fix("use up to 63 letters, digits, hyphens, underscores and dots, starting with a letter or digit"))
}
