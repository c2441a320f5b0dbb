//! Unreliable-datagram queue pairs, each for one multicast group.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;
use std::{io, mem, ptr};

use super::abi::*;
use super::queue_pair::moving_to;
use super::queues::SharedCompletions;
use super::{Buffer, Completion, CompletionQueue, Handle, Id, Library, check};

/// What a device writes ahead of each packet that it receives.
pub const ROUTE_HEADER_BYTES: usize = 40;

/// Where a group's packets go, as the connection manager has worked it out.
#[derive(Clone, Copy)]
pub struct GroupAddress {
    attributes: ibv_ah_attr,
    queue_pair: u32,
    key: u32,
}

impl GroupAddress {
    pub(super) fn new(joined: rdma_ud_param) -> Self {
        Self { attributes: joined.ah_attr, queue_pair: joined.qp_num, key: joined.qkey }
    }
}

/// A request that is over. Its buffer is free again.
pub struct Arrival {
    pub buffer: Buffer,
    /// The queue pair that sent what is in the buffer, or `None` if the request failed.
    pub origin: Option<u32>,
}

/// It either only sends or only receives, so its requests complete in the order of posting.
pub struct GroupQueuePair {
    /// Dropped before the buffers.
    handle: Handle<ibv_qp>,
    /// `None` in a receiver, which is attached to the group instead.
    destination: Option<Handle<ibv_ah>>,
    address: GroupAddress,
    library: &'static Library,
    posted: VecDeque<Buffer>,
    _completions: Arc<SharedCompletions>,
}

impl GroupQueuePair {
    /// `id` has joined the group at `address`.
    pub fn new(
        id: &Id,
        mut address: GroupAddress,
        completions: &CompletionQueue,
        depth: usize,
        is_sender: bool,
        traffic_class: Option<u8>,
    ) -> io::Result<Self> {
        let (device, queue) = (completions.shared.device(), completions.shared.queue.get());
        let (library, domain) = (device.library, device.domain.get());
        let (sends, receives) = if is_sender { (depth as u32, 1) } else { (1, depth as u32) };
        let mut request = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queue,
            recv_cq: queue,
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_UD,
            sq_sig_all: 1,
        };
        // SAFETY: the domain and the queue are alive, and the result keeps them so.
        let pair = unsafe { (library.ibv_create_qp)(domain, &mut request) };
        let handle = Handle::new(pair, library.ibv_destroy_qp)?;
        let (mut first, first_mask) = id.attributes_for(IBV_QPS_INIT)?;
        first.qkey = address.key;
        let steps: [(_, c_int); 3] = [
            (first, first_mask),
            (moving_to(IBV_QPS_RTR), IBV_QP_STATE),
            (moving_to(IBV_QPS_RTS), IBV_QP_STATE | IBV_QP_SQ_PSN),
        ];
        for (mut attributes, mask) in steps {
            // SAFETY: the queue pair is alive.
            check(unsafe { (library.ibv_modify_qp)(pair, &mut attributes, mask) })?;
        }
        let attributes = &mut address.attributes;
        // The program's TTL is not known here. Members beyond a router use their sessions.
        attributes.grh.hop_limit = 1;
        attributes.grh.traffic_class = traffic_class.unwrap_or(attributes.grh.traffic_class);
        // SAFETY: the domain and the queue pair are alive, and the attributes outlive the calls.
        let destination = unsafe {
            if is_sender {
                Some(Handle::new(
                    (library.ibv_create_ah)(domain, attributes),
                    library.ibv_destroy_ah,
                )?)
            } else {
                check((library.ibv_attach_mcast)(pair, &attributes.grh.dgid, attributes.dlid))?;
                None
            }
        };
        let (posted, _completions) = (VecDeque::with_capacity(depth), completions.shared.clone());
        Ok(Self { handle, destination, address, library, posted, _completions })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.handle.get()).qp_num }
    }

    /// Sends what is in the buffer or, in a receiver, has a packet put there. After an error, the
    /// queue pair is good only for dropping.
    pub fn post(&mut self, buffer: Buffer) -> io::Result<()> {
        let is_sender = self.destination.is_some();
        let mut span = if is_sender { buffer.filled_span() } else { buffer.whole_span() };
        self.posted.push_back(buffer);
        let pair = self.handle.get();
        // SAFETY: zero is valid for every field. The request is valid during the call, and its
        // buffer until it is released.
        check(unsafe {
            let operations = &(*(*pair).context).ops;
            let Some(destination) = &self.destination else {
                let mut request =
                    ibv_recv_wr { wr_id: 0, next: ptr::null_mut(), sg_list: &mut span, num_sge: 1 };
                return check((operations.post_recv)(pair, &mut request, &mut ptr::null_mut()));
            };
            let mut request: ibv_send_wr = mem::zeroed();
            (request.sg_list, request.num_sge, request.opcode) = (&mut span, 1, IBV_WR_SEND);
            let GroupAddress { queue_pair: remote_qpn, key: remote_qkey, .. } = self.address;
            request.wr.ud = DatagramTarget { ah: destination.get(), remote_qpn, remote_qkey };
            (operations.post_send)(pair, &mut request, &mut ptr::null_mut())
        })
    }

    /// Releases the oldest buffer. `done` must be from this queue pair's own completion queue.
    pub fn complete(&mut self, Completion(done): &Completion) -> Option<Arrival> {
        let mut buffer = self.posted.pop_front()?;
        buffer.set_length(done.byte_len);
        Some(Arrival { buffer, origin: (done.status == IBV_WC_SUCCESS).then_some(done.src_qp) })
    }
}

impl Drop for GroupQueuePair {
    fn drop(&mut self) {
        let ibv_ah_attr { grh, dlid, .. } = self.address.attributes;
        if self.destination.is_none() {
            // SAFETY: the queue pair is alive. It cannot be destroyed while it is attached.
            unsafe { (self.library.ibv_detach_mcast)(self.handle.get(), &grh.dgid, dlid) };
        }
    }
}
