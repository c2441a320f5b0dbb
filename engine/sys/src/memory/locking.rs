//! `mlockall` for the program's memory alone. Linux would count the library's sparse mappings against
//! the limit, and fill them in.

use std::ops::Range;
use std::ptr::without_provenance_mut;

use rustix::mm::{self, MlockAllFlags, MlockFlags};
use rustix::process::{Resource, getrlimit};

use crate::procfs::Maps;
use crate::{Errno, Result, reserve};

type Addresses = Range<usize>;

/// `image` is the library's code and data, which is locked only where the limit has room for all.
pub fn lock_program(flags: MlockAllFlags, image: Addresses) -> Result<()> {
    let maps = flags.contains(MlockAllFlags::CURRENT).then(Maps::read).flatten();
    let Some(maps) = maps else { return mm::mlockall(flags) };
    let (shared, others): (Vec<_>, Vec<_>) =
        maps.regions().partition(|region| region.name.starts_with("/memfd:keelgram-"));
    let sparse = shared.into_iter().map(|it| it.addresses).chain([reserve::addresses()]);
    let accessible = others.into_iter().filter(|it| it.is_accessible).map(|it| it.addresses);
    // This has Linux judge the request, and fills nothing in.
    let wanted: Vec<_> = match mm::mlockall(flags | MlockAllFlags::ONFAULT) {
        Ok(()) => {
            sparse.for_each(unlock);
            accessible.collect()
        }
        Err(Errno::NOMEM) => {
            let program: Vec<_> = accessible.flat_map(|it| without(it, &image)).collect();
            let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
            if program.iter().map(Range::len).sum::<usize>() as u64 > limit {
                return Err(Errno::NOMEM);
            }
            program
        }
        Err(error) => return Err(error),
    };
    let when = MlockFlags::from_bits_retain(flags.contains(MlockAllFlags::ONFAULT).into());
    for range in wanted {
        // SAFETY: locking changes no content. As in `mlockall`, what cannot be locked is passed over.
        let _ = unsafe { mm::mlock_with(without_provenance_mut(range.start), range.len(), when) };
    }
    if flags.contains(MlockAllFlags::FUTURE) {
        mm::mlockall(flags - MlockAllFlags::CURRENT)?;
    }
    Ok(())
}

fn unlock(range: Addresses) {
    // SAFETY: unlocking changes no content.
    let _ = unsafe { mm::munlock(without_provenance_mut(range.start), range.len()) };
}

/// The parts of `range` before and after `hole`.
fn without(range: Addresses, hole: &Addresses) -> impl Iterator<Item = Addresses> + use<> {
    let parts = [range.start..range.end.min(hole.start), range.start.max(hole.end)..range.end];
    parts.into_iter().filter(|part| !part.is_empty())
}
