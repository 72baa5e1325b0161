//! What is said while images move: bars on a terminal, and otherwise a line for each layer.

use std::io::Write;
use std::sync::LazyLock;

use gabion_engine::Config;
use gabion_engine::images::build::Watcher;
use gabion_image::{Meter, Progress};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::commands::{size, warn};
use crate::say;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub struct Teller {
    pub is_quiet: bool,
}

impl Progress for Teller {
    fn note(&self, line: &str) {
        (!self.is_quiet).then(|| BARS.suspend(|| say::line(line)));
    }

    fn meter(&self, what: &str, total: u64) -> Meter {
        if self.is_quiet || BARS.is_hidden() {
            what.starts_with("pu").then(|| self.note(&format!("{what} ({})", size(total))));
            return Box::new(|_| ());
        }
        let style =
            ProgressStyle::with_template("        {msg:22} [{wide_bar}] {bytes:>10} of {total_bytes:10}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        let bar = ProgressBar::new(total).with_style(style).with_message(what.to_owned());
        let bar = BARS.add(bar.with_finish(ProgressFinish::AndClear));
        Box::new(move |count| bar.inc(count))
    }
}

impl Watcher for Teller {
    fn begin(&self, config: &Config) {
        warn(config);
    }

    fn output(&self, bytes: &[u8]) {
        let _ = (!self.is_quiet).then(|| std::io::stderr().write_all(bytes));
    }
}
