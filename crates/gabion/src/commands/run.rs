use gabion_base::Result;
use gabion_engine::{Config, Run};
use gabion_store::Store;

use super::summary;
use crate::arguments;
use crate::attach::{Attachment, Interrupt};

pub fn run(arguments: arguments::Run) -> Result<u8> {
    let store = Store::open()?;
    let config = Config::load(&store, &arguments.policy.into())?;
    summary::warn_untrusted(&config);
    let attachment = Attachment::new()?;
    let stdio = attachment.stdio();
    let run = Run {
        config,
        name: arguments.name,
        command: arguments.command,
        directory: arguments.workdir,
        stdio,
        remove: arguments.rm,
    };
    let news = gabion_engine::start(&store, &run)?;
    let (ended, interrupt) = attachment.relay(news, |started| {
        if !arguments.quiet {
            summary::banner(&run.config, started);
        }
    })?;
    summary::conclude(&run, &ended, arguments.quiet);
    interrupt.into_iter().for_each(Interrupt::pass_on);
    Ok(ended.code)
}
