//! Text from and for people.

use std::time::Duration;

use anyhow::Result;
use keelgram_ops::settings;
use serde::Serialize;

/// `text`, which another process chose, made unable to start a line or drive the terminal.
pub fn printable(text: &str) -> String {
    let escaped =
        |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escaped).collect()
}

/// Aligned columns under a heading, each line indented.
pub fn table<const N: usize>(indent: &str, heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(str::to_owned);
    let lines = || [&heading].into_iter().chain(rows);
    let width = |column: usize| lines().map(|line| line[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or_default());
    let format = |line: &[String; N]| {
        let cells = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{indent}{}\n", cells.collect::<String>().trim_end())
    };
    lines().map(format).collect()
}

pub fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let amount = format!("{:.1}", count as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {unit}", amount.trim_end_matches(".0"))
}

/// A time as the settings spell it or, as `ping` and `watch` have it, a number of seconds.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let time = settings::parse_duration(&text).or_else(|| settings::parse_duration(&(text + "s")));
    time.filter(|time| !time.is_zero()).ok_or("expected a time above zero, such as 2, 0.5 or 100ms")
}

/// One JSON document on one line.
pub fn print_json(report: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(report)?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_largest_unit_that_fits() {
        let sizes = [0, 1023, 1536, 8 << 20, u64::MAX].map(bytes);
        assert_eq!(sizes, ["0 B", "1023 B", "1.5 KiB", "8 MiB", "16777216 TiB"]);
    }
}
