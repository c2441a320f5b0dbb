//! The state of this process.

use keelgram_net::Net;
use keelgram_sys::process::PerProcess;

use crate::inbound::Inbound;

static NET: PerProcess<Net<Inbound>> = PerProcess::new();

#[inline]
pub(crate) fn net() -> &'static Net<Inbound> {
    NET.get_or_init(|| Net::new(Inbound))
}
