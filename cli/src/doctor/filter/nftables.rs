//! Reads what `nft --json list ruleset` prints, which libnftables-json(5) describes.

use std::ops::RangeInclusive;

use serde_json::Value;

use super::{PortMatch, Rule};

pub fn parse(json: &str) -> serde_json::Result<Vec<Rule>> {
    let ruleset: Value = serde_json::from_str(json)?;
    let objects = items(&ruleset["nftables"]);
    let rules = objects.iter().filter_map(|object| object.get("rule"));
    Ok(rules.filter_map(|rule| read(rule, &Table { objects, rule })).collect())
}

/// `None` for a rule about another protocol.
fn read(json: &Value, table: &Table<'_>) -> Option<Rule> {
    let chain = ["family", "table", "chain"].map(|key| json[key].as_str().unwrap_or("?")).join(" ");
    let title = format!("handle {} in `nft --handle list chain {chain}`", json["handle"]);
    let mut rule = Rule { title, chain, ..Rule::default() };
    for (name, body) in items(&json["expr"]).iter().filter_map(Value::as_object).flatten() {
        match name.as_str() {
            "match" => compare(&mut rule, &body["left"], &body["right"], &body["op"], table)?,
            "vmap" => compare(&mut rule, &body["key"], &body["data"], &Value::Null, table)?,
            "accept" => rule.accepts = true,
            "counter" => {}
            _ => rule.has_conditions = true,
        }
    }
    Some(rule)
}

fn compare(
    rule: &mut Rule,
    left: &Value,
    right: &Value,
    op: &Value,
    table: &Table<'_>,
) -> Option<()> {
    let (protocol, field) = (left["payload"]["protocol"].as_str(), &left["payload"]["field"]);
    let (values, is_negated) = (table.elements(right), op == "!=");
    if let Some(parts) = left["concat"].as_array() {
        for (index, part) in parts.iter().enumerate() {
            let column = values.iter().map(|value| value["concat"][index].clone()).collect();
            compare(rule, part, &column, op, table)?;
        }
    } else if field == "dport" || field == "sport" {
        matches!(protocol, Some("udp" | "th")).then_some(())?;
        let ranges = values.iter().filter_map(|value| ports(op, value)).collect();
        rule.ports.push(PortMatch { ranges, is_negated });
    } else if left["meta"]["key"] == "l4proto" || field == "protocol" || field == "nexthdr" {
        let names_udp = values.iter().any(|&value| value == "udp" || value == libc::IPPROTO_UDP);
        (names_udp != is_negated).then_some(())?;
        rule.names_udp |= names_udp;
    } else if left["ct"]["key"] != "state" {
        rule.has_conditions = true;
    }
    Some(())
}

fn ports(op: &Value, value: &Value) -> Option<RangeInclusive<u16>> {
    let port = |value: &Value| u16::try_from(value.as_u64()?).ok();
    if let Some(ends) = value.get("range") {
        return Some(port(&ends[0])?..=port(&ends[1])?);
    }
    let port = port(value)?;
    Some(match op.as_str() {
        Some("<") => 0..=port.checked_sub(1)?,
        Some("<=") => 0..=port,
        Some(">") => port.checked_add(1)?..=u16::MAX,
        Some(">=") => port..=u16::MAX,
        _ => port..=port,
    })
}

/// The table that `rule` is in.
struct Table<'a> {
    objects: &'a [Value],
    rule: &'a Value,
}

impl<'a> Table<'a> {
    /// The members of a set or the keys of a map, named or not, or else the value itself.
    fn elements<'b>(&self, value: &'b Value) -> Vec<&'b Value>
    where
        'a: 'b,
    {
        let set = value.as_str().and_then(|it| self.named(it.strip_prefix('@')?));
        let set = set.or(value.get("set")).unwrap_or(value);
        let members = set.as_array().map_or(std::slice::from_ref(set), Vec::as_slice);
        let keys = members.iter().map(|member| member.get(0).unwrap_or(member));
        keys.map(|key| key["elem"].get("val").unwrap_or(key)).collect()
    }

    fn named(&self, name: &str) -> Option<&'a Value> {
        let sets = self.objects.iter().filter_map(|it| it.get("set").or(it.get("map")));
        let mut own =
            sets.filter(|set| ["family", "table"].iter().all(|key| set[key] == self.rule[key]));
        own.find(|set| set["name"] == name)?.get("elem")
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
