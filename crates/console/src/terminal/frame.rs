//! A screen as runs of text, each in one style.

use serde::Serialize;
use serde_json::{Value, json};
use vt100::{Cell, Color, Screen};

/// The first of the colours that are given as red, green and blue, and not by their place in the palette.
const RGB: u32 = 1 << 24;

#[derive(Default, PartialEq, Serialize)]
struct Style {
    #[serde(skip_serializing_if = "Option::is_none")]
    colour: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    background: Option<u32>,
    /// The page's classes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    marks: Vec<&'static str>,
}

#[derive(Serialize)]
struct Run {
    text: String,
    #[serde(flatten)]
    style: Style,
}

pub fn of(screen: &Screen) -> Value {
    let (rows, columns) = screen.size();
    let cursor = (!screen.hide_cursor() && screen.scrollback() == 0).then(|| screen.cursor_position());
    let cursor = cursor.map(|(row, column)| (row, column.min(columns.get() - 1)));
    let line = |row: u16| {
        let mut runs: Vec<Run> = Vec::new();
        let cells = (0..columns.get()).filter_map(|column| Some((column, screen.cell(row, column)?)));
        for (column, cell) in cells.filter(|(_, cell)| !cell.is_wide_continuation()) {
            let text = if cell.has_contents() { cell.contents() } else { " " };
            let style = style(cell, cursor == Some((row, column)));
            // A font may give any other character a width of its own, so each gets a box.
            match runs.last_mut().filter(|run| run.style == style && text.is_ascii()) {
                Some(run) => run.text += text,
                None => runs.push(Run { text: text.to_owned(), style }),
            }
        }
        if let Some(last) = runs.last_mut().filter(|run| run.style == Style::default()) {
            last.text.truncate(last.text.trim_end().len());
        }
        runs
    };
    json!({
        "lines": (0..rows.get()).map(line).collect::<Vec<_>>(),
        "columns": columns,
        "back": screen.scrollback(),
        "application_cursor": screen.application_cursor(),
        "bracketed_paste": screen.bracketed_paste(),
    })
}

fn style(cell: &Cell, has_cursor: bool) -> Style {
    let number = |colour| match colour {
        Color::Default => None,
        Color::Idx(place) => Some(u32::from(place)),
        Color::Rgb(red, green, blue) => Some(RGB | u32::from_be_bytes([0, red, green, blue])),
    };
    let marks = [
        (cell.bold(), "bold"),
        (cell.dim(), "dim"),
        (cell.italic(), "italic"),
        (cell.underline(), "underline"),
        (cell.inverse(), "inverse"),
        (!cell.contents().is_ascii(), if cell.is_wide() { "wide" } else { "narrow" }),
        (has_cursor, "cursor"),
    ];
    let marks = marks.into_iter().filter_map(|(is_set, mark)| is_set.then_some(mark)).collect();
    Style { colour: number(cell.fgcolor()), background: number(cell.bgcolor()), marks }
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
                    let frame = super::of(parser.screen());
                    prop_assert_eq!(frame["lines"].as_array().unwrap().len(), usize::from(rows.get()));
                }
            }
        }
    }
}
