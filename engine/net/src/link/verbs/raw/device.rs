//! An open device and its protection domain.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem, ptr};

use keelgram_sys::fd::ForeignFd;
use keelgram_sys::slow;

use super::abi::*;
use super::{EventFd, Handle, Id, Library, check};

pub enum DeviceEvent {
    PortChanged,
    /// An address came or went, as when a bond changes its active slave.
    AddressesChanged,
    QueuePairFailed(u32),
    /// The device, or a queue that all its channels share, is unusable.
    Failed,
    Other,
}

#[derive(Clone, Copy, Default)]
pub struct Port {
    pub is_active: bool,
    pub is_ethernet: bool,
    /// In bytes.
    pub mtu: usize,
}

/// A context of our own. librdmacm's is shared with the program, whose events it would take, and
/// with forked children, which cannot post through it.
pub struct Device {
    pub name: String,
    pub(super) library: &'static Library,
    limits: ibv_device_attr,
    pub(super) domain: Handle<ibv_pd>,
    events: EventFd,
    _commands: ForeignFd,
    pub(super) context: Handle<ibv_context>,
}

impl Device {
    /// Opens the device that `id` is bound to.
    pub fn open(id: &Id) -> io::Result<Arc<Self>> {
        let (library, device) = (id.library(), id.device().ok_or(io::ErrorKind::NotFound)?);
        library.allow_destroying_disowned();
        // SAFETY: the id keeps the device alive until the context does. The fields are dropped
        // before the context, and zero is valid for every attribute.
        unsafe {
            let context = Handle::new((library.ibv_open_device)(device), library.ibv_close_device)?;
            let _commands = ForeignFd::adopt(&raw mut (*context.get()).cmd_fd)?;
            let events = EventFd::adopt(&raw mut (*context.get()).async_fd)?;
            let mut limits = mem::zeroed();
            check((library.ibv_query_device)(context.get(), &mut limits))?;
            let domain = (library.ibv_alloc_pd)(context.get());
            let domain = Handle::new(domain, library.ibv_dealloc_pd)?;
            let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
            Ok(Arc::new(Self { name, library, limits, domain, events, _commands, context }))
        }
    }

    pub fn owns(&self, id: &Id) -> bool {
        // SAFETY: the context is alive.
        id.device() == Some(unsafe { (*self.context.get()).device })
    }

    /// The most entries of one completion queue.
    pub fn max_completions(&self) -> usize {
        self.limits.max_cqe as usize
    }

    /// A port that cannot be read is not active.
    pub fn port(&self, number: u8) -> Port {
        slow::call();
        // SAFETY: the context is alive, and zero is valid for every attribute.
        unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            if (self.library.ibv_query_port)(self.context.get(), number, &mut port) != 0 {
                return Port::default();
            }
            Port {
                is_active: port.state == IBV_PORT_ACTIVE,
                is_ethernet: port.link_layer == IBV_LINK_LAYER_ETHERNET,
                mtu: mtu_bytes(port.active_mtu),
            }
        }
    }

    pub fn next_event(&self) -> Option<DeviceEvent> {
        let mut event = ibv_async_event { element: ptr::null_mut(), event_type: 0 };
        // SAFETY: the context is alive, and so is the event's object until it is acknowledged.
        unsafe {
            check((self.library.ibv_get_async_event)(self.context.get(), &mut event)).ok()?;
            let copy = match event.event_type {
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => DeviceEvent::PortChanged,
                IBV_EVENT_GID_CHANGE => DeviceEvent::AddressesChanged,
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    DeviceEvent::QueuePairFailed((*event.element.cast::<ibv_qp>()).qp_num)
                }
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR => DeviceEvent::Failed,
                _ => DeviceEvent::Other,
            };
            (self.library.ibv_ack_async_event)(&mut event);
            Some(copy)
        }
    }
}

/// Omni-Path has larger MTUs than verbs have names for, and works with the largest of these.
pub(super) fn mtu_bytes(code: u32) -> usize {
    128 << code.clamp(1, 5)
}

pub(super) fn mtu_code(bytes: usize) -> u32 {
    (bytes.clamp(256, 4096) / 128).ilog2()
}

impl AsFd for Device {
    /// Readable when [`Self::next_event`] has one.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.get()
    }
}
