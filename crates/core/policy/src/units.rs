//! Parses and formats sizes, durations and counts, as people write them.

use std::time::Duration;

use gabion_base::{Error, Result, text};

pub const MIB: u64 = 1 << 20;

/// Splits `1.5g` into 1.5 and `g`.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end =
        text.find(|character: char| !character.is_ascii_digit() && character != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

fn malformed(value: &str, kind: &str, fix: &str) -> Error {
    Error::new(format!("`{}` is not {kind}", text::escape(value))).fix(fix)
}

/// Parses a size in bytes. Every unit is a power of 1024, as in Docker.
pub fn parse_size(value: &str) -> Result<u64> {
    const MAX_SIZE: f64 = (1_u64 << 62) as f64;
    let invalid = || malformed(value, "a size", "write a number and a unit, such as 512m, 2g or 2GiB");
    let lower = value.trim().to_ascii_lowercase();
    let (number, unit) = leading_number(&lower).ok_or_else(invalid)?;
    let power = match unit {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        _ => return Err(invalid()),
    };
    let bytes = number * 1024_f64.powi(power);
    if bytes < MAX_SIZE { Ok(bytes as u64) } else { Err(invalid()) }
}

/// Parses a duration. A bare number is in seconds, and parts add up, as in `1h30m`.
pub fn parse_duration(value: &str) -> Result<Duration> {
    const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;
    let invalid = || malformed(value, "a duration", "write a number and a unit, such as 90s, 5m or 1h30m");
    let lower = value.trim().to_ascii_lowercase();
    let mut rest = lower.as_str();
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = leading_number(rest).ok_or_else(invalid)?;
        let unit_length = after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len());
        let (unit, after) = after.split_at(unit_length);
        let seconds = match unit {
            "" if total.is_none() && after.is_empty() => 1.0,
            "ms" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return Err(invalid()),
        };
        total = Some(total.unwrap_or(0.0) + number * seconds);
        rest = after.trim_start();
    }
    match total {
        Some(seconds) if seconds <= MAX_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(invalid()),
    }
}

/// Parses a number of cores, and returns it in thousandths of a core.
pub fn parse_cpus(value: &str) -> Result<u64> {
    match leading_number(value.trim()) {
        Some((cores, "")) if (0.01..=65_536.0).contains(&cores) => Ok((cores * 1000.0).round() as u64),
        _ => Err(malformed(value, "a number of cores", "write a number from 0.01 up, such as 2 or 0.5")),
    }
}

/// Parses a limit on the number of processes.
pub fn parse_pids(value: &str) -> Result<u64> {
    let count = value.trim().parse().ok().filter(|count| (1..=4_000_000).contains(count));
    count.ok_or_else(|| malformed(value, "a number of processes", "write a whole number from 1 to 4000000"))
}

/// Formats a size, such as `1.5GiB`.
pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / 1024_f64.powi(power as i32));
    format!("{}{}", number.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// Formats thousandths of a core as a number of cores.
pub fn show_cpus(thousandths: u64) -> String {
    (thousandths as f64 / 1000.0).to_string()
}

/// Formats a duration in at most two units, such as `1h30m`.
pub fn show_duration(span: Duration) -> String {
    let two_parts = |large: u64, large_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        1..10 => format!("{}s", format!("{:.1}", span.as_secs_f64()).trim_end_matches(".0")),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => two_parts(seconds / 60, "m", seconds % 60, "s"),
        seconds @ 3600..86_400 => two_parts(seconds / 3600, "h", seconds % 3600 / 60, "m"),
        seconds => two_parts(seconds / 86_400, "d", seconds % 86_400 / 3600, "h"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for spelling in ["2g", "2G", "2GB", "2GiB", "2Gi", "2 GiB", "2048m", "2147483648", "2.0g"] {
            assert_eq!(parse_size(spelling), Ok(2 << 30), "{spelling}");
        }
        for wrong in ["", "g", "-1g", "2gg", "1,5g", "1e9", "2 gigs", "1.2.3m", "99999999999t", "inf"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn durations_take_the_usual_spellings() {
        for spelling in ["90", "90s", "1.5m", "1m30s", "1m 30s", "90 seconds", "90000ms", "90S"] {
            assert_eq!(parse_duration(spelling), Ok(Duration::from_secs(90)), "{spelling}");
        }
        for wrong in ["", "m", "-5s", "1m30", "5 fortnights", "1:30", "1 2", "999999999999d"] {
            assert!(parse_duration(wrong).is_err(), "{wrong}");
        }
    }
}
