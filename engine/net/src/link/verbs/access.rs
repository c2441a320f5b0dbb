//! How the manager reaches its link, which is under the owner's lock.

use std::any::Any;
use std::io;

use super::VerbsLink;
use super::endpoints::Endpoints;
use super::pool::Pool;
use crate::link::{Owner, Sink};

/// Each call takes the lock once. The work must make no slow call, and so destroy nothing.
#[derive(Clone, Copy)]
pub struct Access<'a>(pub Owner<'a>);

impl Access<'_> {
    /// `None` if the owner has no such link.
    pub fn with<R>(self, work: impl FnOnce(&mut VerbsLink, Sink<'_>) -> R) -> Option<R> {
        let (mut work, mut result) = (Some(work), None);
        self.0(&mut |link, sink| {
            let both = (link as &mut dyn Any).downcast_mut().zip(work.take());
            result = both.map(|(link, work)| work(link, sink));
        });
        result
    }

    pub fn try_with(self, work: impl FnOnce(&mut VerbsLink) -> io::Result<()>) -> io::Result<()> {
        self.with(|link, _| work(link)).ok_or(io::ErrorKind::NotFound)?
    }

    pub fn with_data_path<R>(
        self,
        adapter: u64,
        work: impl FnOnce(&mut Endpoints, &mut Pool, Sink<'_>) -> R,
    ) -> Option<R> {
        self.with(|link, sink| {
            link.data_paths.get(adapter).map(|(endpoints, pool)| work(endpoints, pool, sink))
        })?
    }
}
