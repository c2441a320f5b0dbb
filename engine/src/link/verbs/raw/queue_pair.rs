//! Reliable queue pairs.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::ibv_wr_opcode::{IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM};
use rdma_sys::*;

use super::queues::{SharedCompletions, SharedReceives};
use super::{CompletionQueue, Handle, Id, Library, Receiver, RemoteMailbox, check};

pub const SEND_QUEUE_DEPTH: usize = 36;

/// Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRIES: u8 = 6;
/// For ever: a peer with no buffers is slow or stopped, and its adapter is still answering.
pub(super) const RNR_RETRIES: u8 = 7;
/// The specification's code for 0.64 ms.
const RNR_DELAY: u8 = 12;
/// Devices do not say how much they take inline, so these are tried in turn.
const INLINE_BYTES: [u32; 3] = [256, 64, 0];

/// The exponent for which all tries together, of 4.096 µs × 2^exponent each, fit in `timeout`.
fn acknowledgement_timeout(timeout: Duration) -> u8 {
    let units = timeout.as_nanos() / (4096 * (u128::from(RETRIES) + 1));
    units.max(1).ilog2().clamp(8, 31) as u8
}

/// One request for the send queue. The memory that it names must stay as it is until it completes,
/// unless it [goes inline](QueuePair::is_inline).
#[derive(Clone, Copy)]
pub enum Work {
    Send(ibv_sge),
    SendTagged(u32, ibv_sge),
    Write(ibv_sge, RemoteMailbox),
    /// Needs no key and no buffer, and the peer's adapter answers it alone.
    EmptyWrite,
}

pub struct QueuePair {
    handle: Handle<ibv_qp>,
    library: &'static Library,
    inline_bytes: usize,
    _parents: (Arc<SharedCompletions>, Arc<SharedCompletions>, Arc<SharedReceives>),
}

impl QueuePair {
    pub fn new(sends: &CompletionQueue, receiver: &Receiver) -> io::Result<Self> {
        let (device, receives) = (receiver.device(), &receiver.completions.shared);
        let create = |max_inline_data| {
            let mut request = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: sends.shared.queue.get(),
                recv_cq: receives.queue.get(),
                srq: receiver.shared.0.get(),
                cap: ibv_qp_cap {
                    max_send_wr: SEND_QUEUE_DEPTH as u32,
                    max_recv_wr: 0,
                    max_send_sge: 1,
                    max_recv_sge: 0,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are alive, and the result keeps them so.
            let pair = unsafe { (device.library.ibv_create_qp)(device.domain.get(), &mut request) };
            io::Result::Ok(Self {
                handle: Handle::new(pair, device.library.ibv_destroy_qp)?,
                library: device.library,
                inline_bytes: max_inline_data as usize,
                _parents: (sends.shared.clone(), receives.clone(), receiver.shared.clone()),
            })
        };
        let [most, some, none] = INLINE_BYTES;
        create(most).or_else(|_| create(some)).or_else(|_| create(none))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.handle.get()).qp_num }
    }

    /// Whether posting copies a message of this length, which frees its buffer at once.
    pub fn is_inline(&self, length: usize) -> bool {
        length <= self.inline_bytes
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair is alive.
        check(unsafe { (self.library.ibv_modify_qp)(self.handle.get(), &mut attributes, mask) })
    }

    /// Joins it to the peer that `id` has heard from. A send unanswered for `timeout` will fail.
    pub fn start(&self, id: &Id, timeout: Duration) -> io::Result<()> {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (settled, mask) = id.attributes_for(state)?;
            let attributes = ibv_qp_attr {
                qp_access_flags: ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
                max_rd_atomic: 0,
                max_dest_rd_atomic: 0,
                min_rnr_timer: RNR_DELAY,
                timeout: acknowledgement_timeout(timeout),
                retry_cnt: RETRIES,
                rnr_retry: RNR_RETRIES,
                ..settled
            };
            self.modify(attributes, mask)?;
        }
        Ok(())
    }

    /// Stops all traffic, and flushes what is posted to the completion queues.
    pub fn halt(&self) {
        // SAFETY: zero is valid for every field.
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..unsafe { mem::zeroed() } };
        let _ = self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int);
    }

    /// Posts `works` with one doorbell. Those that have a number report it when they complete.
    pub fn post(&self, works: &[(Work, Option<u64>)]) -> io::Result<()> {
        let mut chain =
            [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; SEND_QUEUE_DEPTH];
        if works.len() > chain.len() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut next = ptr::null_mut();
        for (link, &(work, number)) in chain.iter_mut().zip(works.iter().rev()) {
            // SAFETY: zero is valid for every field.
            let (request, span) = link.write(unsafe { mem::zeroed() });
            let (opcode, source, target, tag) = match work {
                Work::Send(source) => (IBV_WR_SEND, Some(source), RemoteMailbox::default(), 0),
                Work::SendTagged(tag, source) => {
                    (IBV_WR_SEND_WITH_IMM, Some(source), RemoteMailbox::default(), tag)
                }
                Work::Write(source, target) => (IBV_WR_RDMA_WRITE, Some(source), target, 0),
                Work::EmptyWrite => (IBV_WR_RDMA_WRITE, None, RemoteMailbox::default(), 0),
            };
            request.opcode = opcode;
            request.imm_data_invalidated_rkey_union.imm_data = tag.to_be();
            request.wr.rdma = rdma_t { remote_addr: target.address, rkey: target.key };
            if let Some(source) = source {
                *span = source;
                (request.sg_list, request.num_sge) = (span, 1);
                if self.is_inline(source.length as usize) {
                    request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                }
            }
            if let Some(number) = number {
                request.wr_id = number;
                request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            request.next = next;
            next = request;
        }
        // SAFETY: the chain is valid during the call, and its spans came from live regions.
        check(unsafe { ibv_post_send(self.handle.get(), next, &mut ptr::null_mut()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_retries_fit_in_the_path_timeout() {
        let exponent = |millis| acknowledgement_timeout(Duration::from_millis(millis));
        assert_eq!([0, 150, 470, 15_100].map(exponent), [8, 12, 14, 19]);
    }
}
