//! Shows the progress of long work: as bars on a terminal, and otherwise as a line for each piece of the work.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::sync::LazyLock;

use gabion_base::text::count;
use gabion_engine::images::build::Watcher;
use gabion_engine::screen::ScreenFilter;
use gabion_engine::{BaselineStage, Config};
use gabion_image::Progress;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::say;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

thread_local! {
    /// Filters what the running step of a build writes to the terminal.
    static STEP_FILTER: RefCell<ScreenFilter> = RefCell::default();
}

/// Shows the progress of pulls, pushes and builds of images.
pub struct ImageProgress {
    pub is_quiet: bool,
}

impl Progress for ImageProgress {
    fn note(&self, line: &str) {
        if !self.is_quiet {
            BARS.suspend(|| say::line(line));
        }
    }

    fn meter(&self, what: &str, total: u64) -> gabion_image::Meter {
        if self.is_quiet || BARS.is_hidden() {
            // Without bars, only pulling and pushing get a line.
            if what.starts_with("pu") {
                self.note(&format!("{what} ({})", say::size(total)));
            }
            return Box::new(|_| ());
        }
        let style = bar_style("        {msg:22} [{wide_bar}] {bytes:>10} of {total_bytes:10}");
        let bar = ProgressBar::new(total).with_style(style).with_message(what.to_owned());
        let bar = BARS.add(bar.with_finish(ProgressFinish::AndClear));
        Box::new(move |count| bar.inc(count))
    }
}

impl Watcher for ImageProgress {
    fn begin(&self, config: &Config) {
        say::warn_about_settings(config);
    }

    fn output(&self, bytes: &[u8]) {
        if self.is_quiet {
            return;
        }
        if std::io::stderr().is_terminal() {
            let _ = std::io::stderr().write_all(&STEP_FILTER.with_borrow_mut(|filter| filter.filter(bytes)));
        } else {
            let _ = std::io::stderr().write_all(bytes);
        }
    }

    fn end_output(&self) {
        let _ = std::io::stderr().write_all(&STEP_FILTER.take().resets());
    }
}

fn bar_style(template: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    style.progress_chars("=> ")
}

/// Shows how far some work on many files has come.
pub struct Meter {
    what: &'static str,
    /// The name of what is counted, in the singular.
    unit: &'static str,
    is_quiet: bool,
    bar: Option<ProgressBar>,
}

impl Meter {
    pub fn new(what: &'static str, is_quiet: bool) -> Self {
        Self { what, unit: "file", is_quiet, bar: None }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        if self.is_quiet {
            return;
        }
        if done >= total {
            self.bar = None;
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            if BARS.is_hidden() {
                say::line(format!("{} ({})", self.what, count(total as usize, self.unit)));
            }
            let template =
                format!("gabion: {{msg}} [{{wide_bar}}] {{human_pos}} of {{human_len}} {}s", self.unit);
            let style = bar_style(&template);
            let bar = ProgressBar::new(total).with_style(style).with_message(self.what);
            BARS.add(bar.with_finish(ProgressFinish::AndClear))
        });
        bar.set_position(done);
    }
}

/// Shows how far a start has come with a large project.
pub struct StartMeter {
    history: Meter,
    copy: Meter,
}

impl StartMeter {
    pub fn new(is_quiet: bool) -> Self {
        Self {
            history: Meter {
                unit: "object",
                ..Meter::new("searching git for secrets, only this once", is_quiet)
            },
            copy: Meter::new("copying the project", is_quiet),
        }
    }

    pub fn show(&mut self, stage: BaselineStage, done: u64, total: u64) {
        match stage {
            BaselineStage::ReadingHistory => self.history.show(done, total),
            BaselineStage::Copying => self.copy.show(done, total),
        }
    }
}
