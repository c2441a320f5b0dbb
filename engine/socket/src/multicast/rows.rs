//! Shows the feeds and their members to `keelgram stat`.

use keelgram_ops::stats::groups::{Carriage, GroupRow, GroupRows};
use keelgram_proto::group::{Channel, Groups};
use keelgram_sys::lock::Lock;

use super::host::Host;
use super::stripe;

/// The rows of all stripes, which are shown as one table.
#[derive(Default)]
pub(super) struct Board(Lock<Table>);

#[derive(Default)]
struct Table {
    parts: [Vec<GroupRow>; stripe::COUNT],
    shown: Option<GroupRows>,
}

impl Board {
    pub fn publish(&self, stripe: usize, rows: Vec<GroupRow>) {
        let Table { parts, shown } = &mut *self.0.lock();
        if parts[stripe] != rows {
            parts[stripe] = rows;
            *shown = shown.take().or_else(|| GroupRows::create().ok());
            shown.iter().for_each(|shown| shown.publish(&parts.concat()));
        }
    }
}

pub(super) fn rows(groups: &mut Groups<Host>) -> Vec<GroupRow> {
    let blank = |channel: Channel, is_sent| GroupRow {
        group: channel.group,
        source: channel.source,
        is_sent,
        member: None,
        carriage: Carriage::Kernel,
        lag: 0,
        repairs: 0,
        is_left_behind: false,
    };
    let far = |hears_fabric| if hears_fabric { Carriage::Fabric } else { Carriage::Session };
    let mut rows = Vec::new();
    for feed in groups.feeds().collect::<Vec<_>>() {
        let (blank, before) = (blank(feed.channel, true), rows.len());
        let locals = groups.host().outlets.get(&feed.name).map_or(&[][..], |it| it.locals());
        rows.extend(locals.iter().map(|local| GroupRow {
            member: Some(feed.channel.sender_at(feed.channel.group.port())),
            carriage: Carriage::SharedMemory,
            lag: local.inbox.queue().depth().datagrams as u64,
            ..blank
        }));
        rows.extend(feed.members.iter().map(|member| GroupRow {
            member: Some(member.address),
            carriage: far(member.hears_fabric),
            lag: member.lag,
            repairs: member.repairs,
            is_left_behind: member.is_left_behind,
            ..blank
        }));
        rows.extend((rows.len() == before).then_some(blank));
    }
    rows.extend(groups.receptions().map(|it| GroupRow {
        carriage: if it.is_local { Carriage::SharedMemory } else { far(it.hears_fabric) },
        lag: it.lag,
        repairs: it.repairs,
        ..blank(it.channel, false)
    }));
    rows
}
