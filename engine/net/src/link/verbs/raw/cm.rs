//! Connection ids and their events.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, slice};

use keelgram_sys::fd::{self, ForeignFd};
use keelgram_sys::slow;
use rustix::net::SocketAddrAny;

use super::abi::*;
use super::device::{mtu_bytes, mtu_code};
use super::fork::without_forks;
use super::queue_pair::{RETRIES, moving_to};
use super::{EventFd, GroupAddress, Library, check};
use crate::link::{GREETING_BYTES, Greeting, padded, sockaddr};

/// Reasons for rejection, from the InfiniBand specification's REJ message.
const INVALID_SERVICE_ID: c_int = 8;
const CONSUMER_DEFINED: c_int = 28;
/// These follow the greeting in a rejection. Destroying an unanswered id also rejects, with zeros.
const REFUSED: u8 = 1;
const ABANDONED: u8 = 2;

const BACKLOG: c_int = 1024;
const ROUTE_TIMEOUT_MILLIS: c_int = 1000;

/// What a peer says in its request, or in accepting ours.
#[derive(Clone, Copy)]
pub struct Offer {
    pub greeting: Greeting,
    /// Only the first link format has one, and no other field of a request is free to say so.
    pub has_shared_queue: bool,
    /// The MTU that an accepting peer chose, in bytes. It follows the greeting.
    pub mtu: Option<usize>,
}

pub enum CmEvent {
    AddressResolved,
    /// The neighbour has not answered yet. Resolving may be tried again.
    AddressTimedOut,
    RouteResolved,
    /// For a listener. Dropping the new id refuses the request.
    Requested(Id, Offer),
    /// The peer accepted. Start the queue pair, then call [`Id::establish`].
    Accepted(Offer),
    Established,
    Rejected(Greeting),
    /// The listener lost the request before its owner saw it. Another may fare better.
    Overlooked,
    NoListener,
    /// The id is now a member of a multicast group.
    Joined(GroupAddress),
    Disconnected,
    DeviceRemoved,
    Failed,
    Other,
}

pub struct EventChannel {
    fd: EventFd,
    channel: OwnedChannel,
}

struct OwnedChannel(NonNull<rdma_event_channel>, &'static Library);

// SAFETY: the channel is only a descriptor.
unsafe impl Send for OwnedChannel {}
// SAFETY: as above.
unsafe impl Sync for OwnedChannel {}

impl Drop for OwnedChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds the channel, so none is left.
        unsafe { (self.1.rdma_destroy_event_channel)(self.0.as_ptr()) };
    }
}

impl EventChannel {
    pub fn new(library: &'static Library) -> io::Result<Arc<Self>> {
        // SAFETY: the call takes no arguments.
        let created = without_forks(|| unsafe { (library.rdma_create_event_channel)() });
        let channel = NonNull::new(created).ok_or_else(io::Error::last_os_error)?;
        let channel = OwnedChannel(channel, library);
        // SAFETY: `fd` is dropped before `channel`.
        let fd = unsafe { EventFd::adopt(&raw mut (*created).fd) }?;
        Ok(Arc::new(Self { fd, channel }))
    }

    /// Linux takes commands only under the very credentials that opened the channel. Any change of
    /// them, even to equal ones, leaves a thread unable to use it.
    pub fn refuses_this_thread(&self) -> bool {
        rustix::io::write(self, &[]) == Err(rustix::io::Errno::ACCESS)
    }

    /// The next event, with the token of the id that it is about.
    pub fn next(self: &Arc<Self>) -> Option<(u64, CmEvent)> {
        let OwnedChannel(channel, library) = self.channel;
        let mut event = ptr::null_mut();
        // SAFETY: the channel is alive. The event, its id and its private data are valid until it
        // is acknowledged, and the id of a request is ours to destroy.
        unsafe {
            check(without_forks(|| (library.rdma_get_cm_event)(channel.as_ptr(), &mut event)))
                .ok()?;
            let token = (*(*event).id).context as u64;
            let copy = self.copy(&*event);
            (library.rdma_ack_cm_event)(event);
            Some((token, copy))
        }
    }

    /// # Safety
    /// `event` came from this channel, is unacknowledged, and is copied only once.
    unsafe fn copy(self: &Arc<Self>, event: &rdma_cm_event) -> CmEvent {
        if event.event == RDMA_CM_EVENT_MULTICAST_JOIN {
            // SAFETY: that event has these parameters.
            return CmEvent::Joined(GroupAddress::new(unsafe { event.param.ud }));
        }
        // SAFETY: both kinds of parameters begin with the private data, and librdmacm zeroes what an event does not use.
        let data = unsafe {
            match NonNull::new(event.param.conn.private_data.cast_mut().cast::<u8>()) {
                Some(start) => {
                    slice::from_raw_parts(start.as_ptr(), event.param.conn.private_data_len.into())
                }
                None => &[],
            }
        };
        let after_greeting = data.get(GREETING_BYTES).copied().unwrap_or(0);
        let offer = Offer {
            greeting: padded(data),
            // SAFETY: as above.
            has_shared_queue: unsafe { event.param.conn.srq } != 0,
            mtu: (after_greeting != 0).then(|| mtu_bytes(after_greeting.into())),
        };
        match (event.event, event.status) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => CmEvent::AddressResolved,
            (RDMA_CM_EVENT_ADDR_ERROR, status) if status == -libc::ETIMEDOUT => {
                CmEvent::AddressTimedOut
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => CmEvent::RouteResolved,
            (RDMA_CM_EVENT_CONNECT_REQUEST, _) => {
                CmEvent::Requested(Id { id: event.id, channel: self.clone() }, offer)
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => CmEvent::Accepted(offer),
            (RDMA_CM_EVENT_ESTABLISHED, _) => CmEvent::Established,
            (RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID) => CmEvent::NoListener,
            (RDMA_CM_EVENT_REJECTED, CONSUMER_DEFINED) => match after_greeting {
                REFUSED => CmEvent::Rejected(offer.greeting),
                ABANDONED => CmEvent::Failed,
                _ => CmEvent::Overlooked,
            },
            (RDMA_CM_EVENT_DISCONNECTED, _) => CmEvent::Disconnected,
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => CmEvent::DeviceRemoved,
            (RDMA_CM_EVENT_TIMEWAIT_EXIT, _) => CmEvent::Other,
            _ => CmEvent::Failed,
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.get()
    }
}

/// A connection id. Dropping it disconnects, and discards its unread events.
///
/// It never owns a queue pair: those live in a context of our own, which librdmacm cannot drive.
pub struct Id {
    id: *mut rdma_cm_id,
    channel: Arc<EventChannel>,
}

// SAFETY: librdmacm ties no id to a thread.
unsafe impl Send for Id {}

impl Id {
    /// An id bound to `address`, whose events carry `token`.
    pub fn bind(channel: &Arc<EventChannel>, address: SocketAddr, token: u64) -> io::Result<Self> {
        Self::bind_in(RDMA_PS_TCP, channel, address, token)
    }

    /// An id that asks to join `group` by the device that has `local`. Dropping it leaves.
    pub fn join(channel: &Arc<EventChannel>, local: IpAddr, group: IpAddr) -> io::Result<Self> {
        let this = Self::bind_in(RDMA_PS_UDP, channel, SocketAddr::new(local, 0), 0)?;
        this.device().ok_or(io::ErrorKind::NotFound)?;
        let (group, join) =
            (SocketAddrAny::from(SocketAddr::new(group, 0)), this.library().rdma_join_multicast);
        // SAFETY: the id and the address are valid.
        check(unsafe { join(this.id, group.as_ptr().cast(), ptr::null_mut()) })?;
        Ok(this)
    }

    fn bind_in(
        space: u32,
        channel: &Arc<EventChannel>,
        address: SocketAddr,
        token: u64,
    ) -> io::Result<Self> {
        slow::call();
        let OwnedChannel(events, library) = channel.channel;
        let mut id = ptr::null_mut();
        // SAFETY: the channel is alive, and the token is never used as a pointer.
        check(without_forks(|| unsafe {
            (library.rdma_create_id)(events.as_ptr(), &mut id, token as *mut c_void, space)
        }))?;
        let this = Self { id, channel: channel.clone() };
        let address = SocketAddrAny::from(address);
        // SAFETY: the id and the address are valid.
        check(without_forks(|| unsafe { (library.rdma_bind_addr)(id, address.as_ptr().cast()) }))?;
        Ok(this)
    }

    pub(super) fn library(&self) -> &'static Library {
        self.channel.channel.1
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the id is alive, and librdmacm changes it only inside our calls.
        unsafe { &*self.id }
    }

    /// Moves the id and its unread events. Only `channel` need be usable by this thread.
    ///
    /// Not for a listener: the kernel would leave its waiting requests behind.
    pub fn migrate(&mut self, channel: &Arc<EventChannel>) -> io::Result<()> {
        let events = channel.channel.0.as_ptr();
        // SAFETY: the id and both channels are alive, and all events have been acknowledged.
        check(unsafe { (self.library().rdma_migrate_id)(self.id, events) })?;
        self.channel = channel.clone();
        Ok(())
    }

    pub fn set_token(&mut self, token: u64) {
        // SAFETY: the id is alive, and this field is the owner's.
        unsafe { (*self.id).context = token as *mut c_void };
    }

    /// The device that the id is bound to, if it is InfiniBand or RoCE. Loopback has none.
    pub(super) fn device(&self) -> Option<*mut ibv_device> {
        // SAFETY: a bound id keeps its context and device alive.
        unsafe {
            let device = self.fields().verbs.as_ref()?.device;
            ((*device).transport_type == IBV_TRANSPORT_IB).then_some(device)
        }
    }

    pub fn has_device(&self) -> bool {
        self.device().is_some()
    }

    pub fn device_port(&self) -> u8 {
        self.fields().port_num
    }

    /// The local address.
    pub fn source(&self) -> Option<SocketAddr> {
        // SAFETY: the field is as large as any socket address.
        unsafe { sockaddr::read((&raw const self.fields().route.addr.src_storage).cast()) }
    }

    /// The peer's address.
    pub fn destination(&self) -> Option<SocketAddr> {
        // SAFETY: the field is as large as any socket address.
        unsafe { sockaddr::read((&raw const self.fields().route.addr.dst_storage).cast()) }
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(without_forks(|| unsafe { (self.library().rdma_listen)(self.id, BACKLOG) }))
    }

    pub fn resolve_address(&self, to: SocketAddr, timeout: Duration) -> io::Result<()> {
        let (to, millis) = (SocketAddrAny::from(to), timeout.as_millis() as c_int);
        // SAFETY: the id and the address are valid. The id is bound, so it needs no source.
        check(unsafe {
            (self.library().rdma_resolve_addr)(self.id, ptr::null(), to.as_ptr().cast(), millis)
        })
    }

    /// Call before [`Self::resolve_route`], which derives the VLAN priority from it.
    pub fn set_traffic_class(&self, mut class: u8) -> io::Result<()> {
        let (level, name, value) = (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, (&raw mut class).cast());
        // SAFETY: the id is alive, and the option is one byte.
        check(unsafe { (self.library().rdma_set_option)(self.id, level, name, value, 1) })
    }

    /// Asks the kernel, which never blocks.
    ///
    /// For an InfiniBand or RoCE device librdmacm would first ask ibacm, and wait without limit on
    /// a low descriptor. So for this call the id seems to be on a device of no known kind. The
    /// kernel consults ibacm by itself, with a timeout.
    pub fn resolve_route(&mut self) -> io::Result<()> {
        // SAFETY: the id is alive and ours alone. Zero is valid for a device, and the call reads
        // nothing of the context but its device's transport.
        unsafe {
            let mut device: ibv_device = mem::zeroed();
            device.transport_type = IBV_TRANSPORT_UNKNOWN;
            let mut context = mem::MaybeUninit::<ibv_context>::zeroed();
            (&raw mut (*context.as_mut_ptr()).device).write(&mut device);
            let real = mem::replace(&mut (*self.id).verbs, context.as_mut_ptr());
            let result = check((self.library().rdma_resolve_route)(self.id, ROUTE_TIMEOUT_MILLIS));
            (*self.id).verbs = real;
            result
        }
    }

    /// The MTU that the caller's route has, in bytes. Known once the peer has been heard from.
    pub fn path_mtu(&self) -> io::Result<usize> {
        Ok(mtu_bytes(self.attributes_for(IBV_QPS_RTR)?.0.path_mtu))
    }

    /// `queue_pair` is its number, here and in [`Self::accept`].
    pub fn connect(&self, queue_pair: u32, greeting: &Greeting) -> io::Result<()> {
        // SAFETY: the id is alive, and the greeting outlives the call.
        check(unsafe { (self.library().rdma_connect)(self.id, &mut terms(queue_pair, greeting)) })
    }

    pub fn accept(&self, queue_pair: u32, greeting: &Greeting, mtu: usize) -> io::Result<()> {
        let data = followed_by(greeting, mtu_code(mtu) as u8);
        // SAFETY: the id is alive, and the data outlives the call.
        check(unsafe { (self.library().rdma_accept)(self.id, &mut terms(queue_pair, &data)) })
    }

    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.library().rdma_establish)(self.id) })
    }

    /// Refuses a request. Without a greeting, the peer takes it for a failed path.
    pub fn reject(self, greeting: Option<&Greeting>) {
        let data = match greeting {
            Some(greeting) => followed_by(greeting, REFUSED),
            None => followed_by(&padded(&[]), ABANDONED),
        };
        // SAFETY: the id is alive, and the data has that length.
        unsafe { (self.library().rdma_reject)(self.id, data.as_ptr().cast(), data.len() as u8) };
    }

    /// What the handshake has settled for a queue pair that moves to `state`, and which fields.
    pub(super) fn attributes_for(&self, state: u32) -> io::Result<(ibv_qp_attr, c_int)> {
        let (mut attributes, mut mask) = (moving_to(state), 0);
        // SAFETY: the id is alive.
        check(unsafe { (self.library().rdma_init_qp_attr)(self.id, &mut attributes, &mut mask) })?;
        Ok((attributes, mask))
    }
}

fn followed_by(greeting: &Greeting, last: u8) -> [u8; GREETING_BYTES + 1] {
    std::array::from_fn(|index| greeting.get(index).copied().unwrap_or(last))
}

fn terms(queue_pair: u32, data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        srq: 0,
        qp_num: queue_pair,
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        slow::call();
        let (id, library, has_device) = (self.id, self.library(), self.has_device());
        // SAFETY: the id is ours, and all of its events have been acknowledged.
        without_forks(|| unsafe {
            if has_device {
                (library.rdma_disconnect)(id);
            }
            (library.rdma_destroy_id)(id)
        });
    }
}

/// The context that librdmacm opens for a device, held by an id that does nothing else.
///
/// The id keeps librdmacm from freeing the context, and hears of the device's removal.
pub struct SharedContext {
    /// `None` if the program loaded librdmacm, and so may know these descriptors by number.
    protection: Option<[ForeignFd; 2]>,
    id: Id,
}

impl SharedContext {
    /// `id` must have a device.
    pub fn new(id: Id) -> io::Result<Self> {
        let context = NonNull::new(id.fields().verbs).ok_or(io::ErrorKind::NotFound)?.as_ptr();
        let mut protection = None;
        // SAFETY: the id keeps the context alive.
        let is_held_by_another_link = fd::is_private(unsafe { (*context).cmd_fd });
        if !id.library().is_shared && !is_held_by_another_link {
            // SAFETY: `protection` is dropped before `id`, which keeps the context alive.
            protection = Some(unsafe {
                let commands = ForeignFd::adopt(&raw mut (*context).cmd_fd)?;
                [commands, ForeignFd::adopt(&raw mut (*context).async_fd)?]
            });
        }
        Ok(Self { protection, id })
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn migrate(&mut self, channel: &Arc<EventChannel>) -> io::Result<()> {
        self.id.migrate(channel)
    }

    /// Moves to the context of `id`, an id of the same device, if that is another. When any device is
    /// added, librdmacm before version 52 can take the others for new too, and opens them again.
    pub fn follow(&mut self, mut id: Id, token: u64) -> io::Result<()> {
        if id.fields().verbs != self.id.fields().verbs {
            id.set_token(token);
            mem::replace(self, Self::new(id)?).close();
        }
        Ok(())
    }

    /// Says whether the descriptors were ours to close. Ids that still name the context need neither.
    fn close(self) -> bool {
        let Self { protection, id } = self;
        let (context, is_ours) = (id.fields().verbs, protection.is_some());
        drop(protection);
        if is_ours {
            // SAFETY: `id` keeps the context alive. librdmacm's later close of -1 does nothing.
            unsafe {
                libc::close(mem::replace(&mut (*context).cmd_fd, -1));
                libc::close(mem::replace(&mut (*context).async_fd, -1));
            }
        }
        is_ours
    }

    /// Lets go of a device that is being removed. Its other ids must be gone.
    ///
    /// librdmacm closes a context only while listing devices. That opens all the others, and closes
    /// nothing if none is left, so it is used only when the descriptors are not ours to close.
    pub fn release(self) {
        let library = self.id.library();
        if self.close() {
            return;
        }
        // SAFETY: the list is freed once, and not used.
        without_forks(|| unsafe {
            let list = (library.rdma_get_devices)(ptr::null_mut());
            if !list.is_null() {
                (library.rdma_free_devices)(list);
            }
        });
    }
}
