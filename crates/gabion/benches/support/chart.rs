//! The README's chart.

use std::time::Duration;

const WIDTH: usize = 640;
const ROW: usize = 28;
const TOP: usize = 40;
/// Where the bars begin, and the length of the longest.
const LEFT: f64 = 130.0;
const LONGEST: f64 = 430.0;

/// An SVG with a bar for each, the shortest first, on a linear scale. Its colours suit light and dark pages.
pub fn bars(title: &str, mut times: Vec<(&str, Duration)>) -> String {
    times.sort_by_key(|(_, time)| *time);
    let (slowest, height) = (times.last().unwrap().1, TOP + ROW * times.len());
    let row = |(index, (name, time)): (usize, &(&str, Duration))| {
        let (top, length) = (TOP + ROW * index, LONGEST * time.div_duration_f64(slowest));
        let (line, milliseconds) = (top + 14, time.as_secs_f64() * 1000.0);
        let (fill, weight) = if *name == "Gabion" { ("#d9730d", "bold") } else { ("#8b949e", "normal") };
        let decimals = usize::from(milliseconds < 10.0);
        format!(
            r#"<g font-weight="{weight}"><text x="{}" y="{line}" text-anchor="end">{name}</text>
<rect x="{LEFT}" y="{top}" width="{length:.1}" height="18" fill="{fill}"/>
<text x="{:.1}" y="{line}">{milliseconds:.decimals$} ms</text></g>
"#,
            LEFT - 10.0,
            LEFT + length + 8.0,
        )
    };
    let rows: String = times.iter().enumerate().map(row).collect();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="14" fill="#737b85">
<title>{title}</title>
<text x="{LEFT}" y="22" font-weight="bold">{title}</text>
{rows}</svg>
"##
    )
}
