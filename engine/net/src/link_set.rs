//! The links of one shard.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use keelgram_ops::settings::{self, LinkChoice};
use keelgram_proto::link::Links;
use keelgram_sys::fd::{Fork, PrivateFd};
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::link::{self, ChannelId, Link, LinkKind, Transport};

pub struct LinkSet {
    open: Vec<(LinkKind, Box<dyn Transport>)>,
    /// Readable when any link's data descriptor is. `None` with just one link.
    any_data: Option<PrivateFd>,
}

/// The links for sessions that `KEELGRAM_LINKS` allows, best first.
pub fn allowed_links() -> impl Iterator<Item = LinkKind> {
    settings::get().links.iter().filter_map(|choice| match choice {
        LinkChoice::Shm => settings::get().shared_dir.as_ref().map(|_| LinkKind::Shm),
        LinkChoice::Verbs => Some(LinkKind::Verbs),
        LinkChoice::Tcp => Some(LinkKind::Tcp),
    })
}

impl LinkSet {
    pub fn open() -> io::Result<Self> {
        let open = |kind| {
            let complain =
                |error: &io::Error| tracing::warn!("the {kind:?} link is unusable: {error}");
            Some((kind, link::open(kind).inspect_err(complain).ok()?))
        };
        let open: Vec<_> = allowed_links().filter_map(open).collect();
        if open.len() == 1 {
            return Ok(Self { open, any_data: None });
        }
        let merged = PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?, Fork::Close)?;
        for (_, link) in &open {
            epoll::add(&merged, link.data_fd(), EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { open, any_data: Some(merged) })
    }

    pub fn iter(&self) -> impl Iterator<Item = (LinkKind, &dyn Transport)> {
        self.open.iter().map(|(kind, link)| (*kind, &**link))
    }

    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (LinkKind, &mut dyn Transport)> {
        self.open.iter_mut().map(|(kind, link)| (*kind, &mut **link))
    }

    pub fn ports(&self, wanted: LinkKind, channel: ChannelId) -> Option<[u16; 2]> {
        self.iter().find(|(kind, _)| *kind == wanted)?.1.ports(channel)
    }

    pub fn data_fd(&self) -> BorrowedFd<'_> {
        self.any_data.as_ref().map_or_else(|| self.open[0].1.data_fd(), AsFd::as_fd)
    }
}

impl Links for LinkSet {
    fn get(&mut self, wanted: LinkKind) -> Option<&mut dyn Link> {
        self.iter_mut().find(|(kind, _)| *kind == wanted).map(|(_, link)| link as _)
    }
}
