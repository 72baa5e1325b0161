//! Turns the emulator's screen into JSON for the page. Each line is a list of runs of text, each in one style.

use serde::Serialize;
use serde_json::{Value, json};
use vt100::{Cell, Color, Screen};

/// This bit is set in a colour that is given as red, green and blue, and not by its index in the palette.
const RGB_FLAG: u32 = 1 << 24;

#[derive(Default, PartialEq, Serialize)]
struct Style {
    #[serde(skip_serializing_if = "Option::is_none")]
    colour: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    background: Option<u32>,
    /// The CSS classes that the page gives the text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    marks: Vec<&'static str>,
}

#[derive(Serialize)]
struct Run {
    text: String,
    #[serde(flatten)]
    style: Style,
}

pub fn render(screen: &Screen) -> Value {
    let (rows, columns) = screen.size();
    let cursor = visible_cursor(screen);
    json!({
        "lines": (0..rows.get()).map(|row| render_line(screen, row, cursor)).collect::<Vec<_>>(),
        "columns": columns,
        "back": screen.scrollback(),
        "application_cursor": screen.application_cursor(),
        "bracketed_paste": screen.bracketed_paste(),
    })
}

/// Returns the cursor's row and column, unless it is hidden or the screen is scrolled back.
fn visible_cursor(screen: &Screen) -> Option<(u16, u16)> {
    if screen.hide_cursor() || screen.scrollback() != 0 {
        return None;
    }
    let (_, columns) = screen.size();
    let (row, column) = screen.cursor_position();
    Some((row, column.min(columns.get() - 1)))
}

fn render_line(screen: &Screen, row: u16, cursor: Option<(u16, u16)>) -> Vec<Run> {
    let (_, columns) = screen.size();
    let mut runs: Vec<Run> = Vec::new();
    for column in 0..columns.get() {
        let Some(cell) = screen.cell(row, column) else { continue };
        if cell.is_wide_continuation() {
            continue;
        }
        let text = if cell.has_contents() { cell.contents() } else { " " };
        let style = style(cell, cursor == Some((row, column)));
        // A font may give any character outside ASCII a width of its own, so each of those gets a run to itself.
        match runs.last_mut() {
            Some(run) if run.style == style && text.is_ascii() => run.text += text,
            _ => runs.push(Run { text: text.to_owned(), style }),
        }
    }
    if let Some(last) = runs.last_mut()
        && last.style == Style::default()
    {
        last.text.truncate(last.text.trim_end().len());
    }
    runs
}

fn colour_number(colour: Color) -> Option<u32> {
    match colour {
        Color::Default => None,
        Color::Idx(index) => Some(u32::from(index)),
        Color::Rgb(red, green, blue) => Some(RGB_FLAG | u32::from_be_bytes([0, red, green, blue])),
    }
}

fn style(cell: &Cell, has_cursor: bool) -> Style {
    let marks = [
        (cell.bold(), "bold"),
        (cell.dim(), "dim"),
        (cell.italic(), "italic"),
        (cell.underline(), "underline"),
        (cell.inverse(), "inverse"),
        (!cell.contents().is_ascii(), if cell.is_wide() { "wide" } else { "narrow" }),
        (has_cursor, "cursor"),
    ];
    let marks = marks.into_iter().filter(|(is_set, _)| *is_set).map(|(_, mark)| mark).collect();
    Style { colour: colour_number(cell.fgcolor()), background: colour_number(cell.bgcolor()), marks }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::terminal::Size;

    const OUTPUT: &str = "(\x1b\\[\\??(0|1|2|3|6|7|47|1049|65535)?(;[0-9]{1,2})?[@A-MPSTXbdfhlmr`]|\x1b[78Mc]|[a字é\u{301}\u{fe0f}❤\r\n\t\x08]){0,30}";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// A panic in the emulator would end the console.
        #[test]
        fn any_output_at_any_size_gives_a_frame(steps in prop::collection::vec((0..12_u16, 0..12_u16, OUTPUT), 1..5)) {
            let mut parser = vt100::Parser::new(vt100::Parser::DEFAULT_ROWS, vt100::Parser::DEFAULT_COLS, 5);
            for (rows, columns, output) in steps {
                let (rows, columns) = Size { rows, columns }.bounded();
                parser.set_size(rows, columns);
                parser.process(output.as_bytes());
                for back in [3, 0] {
                    parser.screen_mut().set_scrollback(back);
                    let frame = super::render(parser.screen());
                    prop_assert_eq!(frame["lines"].as_array().unwrap().len(), usize::from(rows.get()));
                }
            }
        }
    }
}
