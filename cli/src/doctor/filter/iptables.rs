//! Reads what `iptables-save` prints.

use super::{PortMatch, Rule};

/// `family` is nftables' name for the one that `program` serves.
pub fn parse(program: &str, family: &str, saved: &str) -> Vec<Rule> {
    let (mut table, mut rules) = ("", Vec::new());
    for line in saved.lines() {
        if let Some(name) = line.strip_prefix('*') {
            table = name;
        } else if let Some(words) = shlex::split(line)
            && let [append, chain, rest @ ..] = &words[..]
            && append == "-A"
        {
            let title = format!("`{program} -t {table} {line}`");
            let chain = format!("{family} {table} {chain}");
            rules.extend(read(rest).map(|rule| Rule { title, chain, ..rule }));
        }
    }
    rules
}

/// `None` for a rule about another protocol.
fn read(words: &[String]) -> Option<Rule> {
    let mut rule = Rule::default();
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = words.next() {
        let is_negated = word == "!";
        match if is_negated { words.next()? } else { word } {
            "-p" => match (words.next()? == "udp", is_negated) {
                (true, false) => rule.names_udp = true,
                (false, true) => {}
                _ => return None,
            },
            "--dport" | "--sport" | "--dports" | "--sports" | "--ports" => {
                let range = |item: &str| {
                    let (first, last) = item.split_once(':').unwrap_or((item, item));
                    Some(first.parse().ok()?..=last.parse().ok()?)
                };
                let ranges = words.next()?.split(',').filter_map(range).collect();
                rule.ports.push(PortMatch { ranges, is_negated });
            }
            "-j" => rule.accepts = words.next()? == "ACCEPT",
            "-m" | "--comment" | "--ctstate" | "--state" => drop(words.next()),
            _ => rule.has_conditions = true,
        }
    }
    Some(rule)
}
