//! Completion queues, and the receive queue that a device's channels share.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem, ptr, slice};

use rdma_sys::*;

use super::memory::Region;
use super::{Device, EventFd, Handle, SLOT_BYTES, check};
use crate::stats::{self, Counter};

const COMPLETIONS_PER_CALL: usize = 16;
const REFILL_BATCH: usize = 16;

pub struct CompletionChannel {
    fd: EventFd,
    channel: Handle<ibv_comp_channel>,
    device: Arc<Device>,
}

impl CompletionChannel {
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let library = device.library;
        // SAFETY: the context is alive, and `fd` is dropped before `channel`.
        unsafe {
            let channel = (library.ibv_create_comp_channel)(device.context.get());
            let channel = Handle::new(channel, library.ibv_destroy_comp_channel)?;
            let fd = EventFd::adopt(&raw mut (*channel.get()).fd)?;
            Ok(Arc::new(Self { fd, channel, device: device.clone() }))
        }
    }

    /// Takes the events of `queues`, which are all that use this channel, so that the descriptor is
    /// quiet and they can be armed again.
    pub fn take_events(&self, mut queues: [&mut CompletionQueue; 2]) {
        let library = self.device.library;
        while queues.iter().any(|queue| queue.is_armed) {
            let (mut fired, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is alive, and so is any queue that it names.
            unsafe {
                if (library.ibv_get_cq_event)(self.channel.get(), &mut fired, &mut context) != 0 {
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

/// The part of a completion queue that its queue pairs keep alive.
pub(super) struct SharedCompletions {
    pub queue: Handle<ibv_cq>,
    channel: Arc<CompletionChannel>,
}

pub struct CompletionQueue {
    pub(super) shared: Arc<SharedCompletions>,
    capacity: usize,
    /// The channel will turn readable at the next completion, or already has.
    is_armed: bool,
    /// The first `fetched` have been taken from the device, and not yet visited.
    completions: Box<MaybeUninit<[ibv_wc; COMPLETIONS_PER_CALL]>>,
    fetched: usize,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, capacity: usize) -> io::Result<Self> {
        let (library, context) = (channel.device.library, channel.device.context.get());
        // SAFETY: the context and the channel are alive.
        let queue = unsafe {
            let events = channel.channel.get();
            (library.ibv_create_cq)(context, capacity as c_int, ptr::null_mut(), events, 0)
        };
        let queue = Handle::new(queue, library.ibv_destroy_cq)?;
        let shared = Arc::new(SharedCompletions { queue, channel: channel.clone() });
        Ok(Self { shared, capacity, is_armed: false, completions: Box::new_uninit(), fetched: 0 })
    }

    fn get(&self) -> *mut ibv_cq {
        self.shared.queue.get()
    }

    /// Grows the queue to hold `needed` completions: an overrun would break every channel.
    pub fn reserve(&mut self, needed: usize) -> io::Result<()> {
        if needed > self.capacity {
            let device = &self.shared.channel.device;
            let capacity = (2 * needed).min(device.limits.max_cqe as usize).max(needed);
            // SAFETY: the queue is alive.
            check(unsafe { (device.library.ibv_resize_cq)(self.get(), capacity as c_int) })?;
            self.capacity = capacity;
        }
        Ok(())
    }

    /// Says whether this call armed it, in which case a completion may just have been missed.
    pub fn arm(&mut self) -> bool {
        let was_armed = self.is_armed;
        // SAFETY: the queue is alive.
        self.is_armed = was_armed || unsafe { ibv_req_notify_cq(self.get(), 0) } == 0;
        self.is_armed && !was_armed
    }

    /// Says whether `drain` has anything to visit.
    #[inline(always)]
    fn fetch(&mut self) -> bool {
        if self.fetched == 0 {
            let room = self.completions.as_mut_ptr().cast();
            // SAFETY: the queue is alive, and there is room for this many.
            let count = unsafe { ibv_poll_cq(self.get(), COMPLETIONS_PER_CALL as c_int, room) };
            self.fetched = count.max(0) as usize;
        }
        self.fetched != 0
    }

    /// Visits every completion that is there now.
    #[inline(always)]
    fn drain(&mut self, mut visit: impl FnMut(&ibv_wc)) {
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

    /// Visits finished sends: the queue pair's number, and the request's if it succeeded.
    pub fn drain_sends(&mut self, mut visit: impl FnMut(u32, Option<u64>)) {
        self.drain(|done| {
            visit(done.qp_num, (done.status == ibv_wc_status::IBV_WC_SUCCESS).then_some(done.wr_id))
        });
    }
}

pub enum Received<'a> {
    Message(&'a [u8]),
    /// A message with an immediate value.
    Tagged(u32, &'a [u8]),
    Failure,
}

/// The part of a receive queue that its queue pairs keep alive.
pub(super) struct SharedReceives(pub Handle<ibv_srq>, Arc<Device>);

/// A shared receive queue with its buffers. They are only staging: each is lent for one call.
pub struct Receiver {
    pub(super) shared: Arc<SharedReceives>,
    pub completions: CompletionQueue,
    region: Region,
    count: usize,
    /// Buffers that are not posted.
    spent: Vec<usize>,
}

impl Receiver {
    pub fn new(channel: &Arc<CompletionChannel>, count: usize) -> io::Result<Self> {
        let device = &channel.device;
        let count = count.min(device.limits.max_srq_wr as usize);
        let region =
            Region::new(device, count * SLOT_BYTES, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)?;
        let attr = ibv_srq_attr { max_wr: count as u32, max_sge: 1, srq_limit: 0 };
        let mut request = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is alive.
        let queue = unsafe { (device.library.ibv_create_srq)(device.domain.get(), &mut request) };
        let queue = Handle::new(queue, device.library.ibv_destroy_srq)?;
        let mut this = Self {
            shared: Arc::new(SharedReceives(queue, device.clone())),
            completions: CompletionQueue::new(channel, count)?,
            region,
            count,
            spent: (0..count).collect(),
        };
        this.refill()?;
        Ok(this)
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.shared.1
    }

    /// If so, call `drain`.
    #[inline(always)]
    pub fn has_arrivals(&mut self) -> bool {
        self.completions.fetch()
    }

    /// Visits what has arrived, with the number of its queue pair.
    pub fn drain(&mut self, mut visit: impl FnMut(u32, Received<'_>)) {
        self.completions.drain(|done| {
            let (index, length) = (done.wr_id as usize, done.byte_len as usize);
            if index >= self.count {
                return;
            }
            self.spent.push(index);
            if done.status != ibv_wc_status::IBV_WC_SUCCESS
                || done.opcode != ibv_wc_opcode::IBV_WC_RECV
                || length > SLOT_BYTES
            {
                return visit(done.qp_num, Received::Failure);
            }
            // SAFETY: the range is inside the region, and ours until it is posted again. Both
            // members of the union are plain numbers.
            let (bytes, tag) = unsafe {
                let bytes = slice::from_raw_parts(self.region.at(index * SLOT_BYTES), length);
                (bytes, u32::from_be(done.imm_data_invalidated_rkey_union.imm_data))
            };
            match done.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 {
                0 => visit(done.qp_num, Received::Message(bytes)),
                _ => visit(done.qp_num, Received::Tagged(tag, bytes)),
            }
        });
    }

    /// Whether enough buffers are spent to be worth posting.
    pub fn has_batch(&self) -> bool {
        self.spent.len() >= REFILL_BATCH.min(self.count / 4)
    }

    pub fn is_low(&self) -> bool {
        self.spent.len() >= self.count / 4
    }

    pub fn refill(&mut self) -> io::Result<()> {
        stats::add(Counter::PostRecvBufCalled, 1);
        for batch in self.spent.chunks(REFILL_BATCH) {
            // SAFETY: zero is valid for every field.
            let mut chain: [(ibv_recv_wr, ibv_sge); REFILL_BATCH] = unsafe { mem::zeroed() };
            let mut next = ptr::null_mut();
            for ((request, span), &index) in chain.iter_mut().zip(batch) {
                *span = self.region.span(index * SLOT_BYTES, SLOT_BYTES);
                *request = ibv_recv_wr { wr_id: index as u64, next, sg_list: span, num_sge: 1 };
                next = request;
            }
            // SAFETY: the chain is valid during the call, and nothing refers to its buffers.
            let posted =
                unsafe { ibv_post_srq_recv(self.shared.0.get(), next, &mut ptr::null_mut()) };
            if let Err(error) = check(posted) {
                self.spent.clear();
                return Err(error);
            }
        }
        self.spent.clear();
        Ok(())
    }
}
