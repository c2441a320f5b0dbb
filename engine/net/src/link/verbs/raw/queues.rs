//! Completion queues, and the channel on which they wake their owner.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem, ptr, slice};

use super::abi::*;
use super::{Device, EventFd, Handle};

const COMPLETIONS_PER_CALL: usize = 16;

pub struct CompletionChannel {
    fd: EventFd,
    channel: OwnedChannel,
    device: Arc<Device>,
}

struct OwnedChannel(mem::ManuallyDrop<Handle<ibv_comp_channel>>);

impl Drop for OwnedChannel {
    fn drop(&mut self) {
        let channel = self.0.get();
        // SAFETY: its queues held the channel, so none is in use. If they could not be destroyed,
        // as after a reset of the device, the call frees nothing and the descriptor is still ours.
        unsafe {
            if (self.0.destroy)(channel) != 0 {
                libc::close(mem::replace(&mut (*channel).fd, -1));
            }
        }
    }
}

impl CompletionChannel {
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let library = device.library;
        // SAFETY: the context is alive, and `fd` is dropped before `channel`.
        unsafe {
            let channel = (library.ibv_create_comp_channel)(device.context.get());
            let channel = Handle::new(channel, library.ibv_destroy_comp_channel)?;
            let channel = OwnedChannel(mem::ManuallyDrop::new(channel));
            let fd = EventFd::adopt(&raw mut (*channel.0.get()).fd)?;
            Ok(Arc::new(Self { fd, channel, device: device.clone() }))
        }
    }

    /// Takes the events of `queues`, which are all that use this channel, so that the descriptor is
    /// quiet and they can be armed again.
    pub fn take_events(&self, queues: &mut [CompletionQueue]) {
        let library = self.device.library;
        while queues.iter().any(|queue| queue.is_armed) {
            let (mut fired, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is alive, and so is any queue that it names.
            unsafe {
                if (library.ibv_get_cq_event)(self.channel.0.get(), &mut fired, &mut context) != 0 {
                    return;
                }
                (library.ibv_ack_cq_events)(fired, 1);
            }
            queues.iter_mut().for_each(|queue| queue.is_armed &= queue.get() != fired);
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.get()
    }
}

/// The device's word that a request is over. Only this frees a queue pair's buffers while it runs.
#[repr(transparent)]
pub struct Completion(pub(super) ibv_wc);

impl Completion {
    /// The [key](super::QueuePair::key) of its queue pair.
    pub fn key(&self) -> u32 {
        (self.0.wr_id >> 32) as u32
    }

    /// The immediate value of a message that has arrived.
    pub fn tag(&self) -> Option<u32> {
        (self.0.wc_flags & IBV_WC_WITH_IMM != 0).then_some(u32::from_be(self.0.imm_data))
    }
}

/// The part of a completion queue that its queue pairs keep alive.
pub struct SharedCompletions {
    pub(super) queue: Handle<ibv_cq>,
    channel: Arc<CompletionChannel>,
}

impl SharedCompletions {
    pub fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }
}

pub struct CompletionQueue {
    pub(super) shared: Arc<SharedCompletions>,
    capacity: usize,
    /// The channel will turn readable at the next completion, or already has.
    is_armed: bool,
    /// The first `fetched` have been taken from the device, and not yet visited.
    completions: Box<MaybeUninit<[Completion; COMPLETIONS_PER_CALL]>>,
    fetched: usize,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, capacity: usize) -> io::Result<Self> {
        let (library, context) = (channel.device.library, channel.device.context.get());
        // SAFETY: the context and the channel are alive.
        let queue = unsafe {
            let events = channel.channel.0.get();
            (library.ibv_create_cq)(context, capacity as c_int, ptr::null_mut(), events, 0)
        };
        let queue = Handle::new(queue, library.ibv_destroy_cq)?;
        let shared = Arc::new(SharedCompletions { queue, channel: channel.clone() });
        Ok(Self { shared, capacity, is_armed: false, completions: Box::new_uninit(), fetched: 0 })
    }

    /// What a queue pair is made with.
    pub fn shared(&self) -> Arc<SharedCompletions> {
        self.shared.clone()
    }

    fn get(&self) -> *mut ibv_cq {
        self.shared.queue.get()
    }

    #[inline(always)]
    fn driver(&self) -> &ibv_context_ops {
        // SAFETY: the queue is alive, and so is its context.
        unsafe { &(*(*self.get()).context).ops }
    }

    /// Says whether this call armed it, in which case a completion may just have been missed.
    pub fn arm(&mut self) -> bool {
        let was_armed = self.is_armed;
        // SAFETY: the queue is alive.
        self.is_armed = was_armed || unsafe { (self.driver().req_notify_cq)(self.get(), 0) } == 0;
        self.is_armed && !was_armed
    }

    /// Says whether `drain` has anything to visit.
    #[inline(always)]
    pub fn fetch(&mut self) -> bool {
        if self.fetched == 0 {
            let room = self.completions.as_mut_ptr().cast();
            // SAFETY: the queue is alive, and there is room for this many.
            let count =
                unsafe { (self.driver().poll_cq)(self.get(), COMPLETIONS_PER_CALL as c_int, room) };
            self.fetched = count.max(0) as usize;
        }
        self.fetched != 0
    }

    /// Visits every completion that is there now.
    #[inline(always)]
    pub fn drain(&mut self, mut visit: impl FnMut(&Completion)) {
        for _ in 0..=self.capacity / COMPLETIONS_PER_CALL {
            self.fetch();
            let (first, count) = (self.completions.as_ptr().cast(), mem::take(&mut self.fetched));
            // SAFETY: the queue filled in as many entries as it said.
            unsafe { slice::from_raw_parts(first, count) }.iter().for_each(&mut visit);
            if count < COMPLETIONS_PER_CALL {
                return;
            }
        }
    }
}
