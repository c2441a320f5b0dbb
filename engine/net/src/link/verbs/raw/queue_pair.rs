//! Reliable queue pairs, which own the buffers that are posted to them.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{io, mem, ptr};

use keelgram_sys::slow;

use super::abi::*;
use super::device::mtu_code;
use super::queues::SharedCompletions;
use super::{Buffer, Completion, Handle, Id, Library, RemoteMailbox, check};

pub const MAX_DEPTH: usize = 64;

/// The most that an adapter makes. It means for ever to a receiver that is not ready, and Soft-RoCE
/// always takes it so.
pub(super) const RETRIES: u8 = 7;
/// The specification's code for 0.64 ms.
const RNR_DELAY: u8 = 12;
/// Devices do not say how much they take inline, so after the size wanted these are tried in turn.
/// The first two are Intel's and Broadcom's limits.
const LESSER_INLINE_BYTES: [u32; 5] = [101, 96, 64, 32, 0];
/// Set in the ids of receives, so that no completion of one can pass for a send's.
const RECEIVE: u64 = 1 << 31;

/// The exponent for which all tries together, of 4.096 µs × 2^exponent each, fit in `timeout`.
fn acknowledgement_timeout(timeout: Duration) -> u8 {
    let units = timeout.as_nanos() / (4096 * (u128::from(RETRIES) + 1));
    units.max(1).ilog2().clamp(8, 31) as u8
}

/// Attributes that say nothing but the state.
pub(super) fn moving_to(state: u32) -> ibv_qp_attr {
    // SAFETY: zero is valid for every field.
    let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
    attributes.qp_state = state;
    attributes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Requests in each of the two queues, up to [`MAX_DEPTH`].
    pub depth: usize,
    pub inline_bytes: u32,
}

/// What the owner decides of a connection. The connection manager settles the rest.
#[derive(Clone, Copy)]
pub struct Path {
    pub mtu: usize,
    /// The adapter is asked to spread its tries over this time. `None` keeps the route's own.
    pub timeout: Option<Duration>,
    /// The owner cannot always tell a dead path by itself.
    pub must_give_up: bool,
    pub traffic_class: Option<u8>,
}

pub enum Work {
    /// With an immediate value, if there is one. No buffer makes an empty message.
    Send(Option<Buffer>, Option<u32>),
    Write(Buffer, RemoteMailbox),
    /// Needs no key and no buffer, and the peer's adapter answers it alone.
    EmptyWrite,
}

pub struct QueuePair {
    /// `None` if it could not be stopped in any other way. It is dropped before the buffers.
    handle: Option<Handle<ibv_qp>>,
    library: &'static Library,
    key: u32,
    number: u32,
    shape: Shape,
    /// Requests are numbered from 1. These are the last that was posted, and that is known done.
    posted: u64,
    completed: u64,
    /// Each with the number of its request.
    sending: VecDeque<(u64, Buffer)>,
    receiving: VecDeque<Buffer>,
    received: u64,
    _parents: [Arc<SharedCompletions>; 2],
}

impl QueuePair {
    pub fn new(
        sends: &Arc<SharedCompletions>,
        receives: &Arc<SharedCompletions>,
        shape: Shape,
    ) -> io::Result<Self> {
        static NEXT_KEY: AtomicU32 = AtomicU32::new(0);
        let (device, depth) = (sends.device(), shape.depth.min(MAX_DEPTH));
        let create = |max_inline_data| {
            let mut request = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: sends.queue.get(),
                recv_cq: receives.queue.get(),
                srq: ptr::null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr: depth as u32,
                    max_recv_wr: depth as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are alive, and the result keeps them so.
            let pair = unsafe { (device.library.ibv_create_qp)(device.domain.get(), &mut request) };
            // Some drivers succeed, and grant less than was asked.
            let granted = request.cap.max_inline_data.min(max_inline_data);
            Handle::new(pair, device.library.ibv_destroy_qp).map(|handle| (handle, granted))
        };
        let lesser = LESSER_INLINE_BYTES.into_iter().filter(|bytes| *bytes < shape.inline_bytes);
        let (handle, inline_bytes) = lesser
            .fold(create(shape.inline_bytes), |made, bytes| made.or_else(|_| create(bytes)))?;
        Ok(Self {
            // SAFETY: the queue pair is alive.
            number: unsafe { (*handle.get()).qp_num },
            handle: Some(handle),
            library: device.library,
            key: NEXT_KEY.fetch_add(1, Ordering::Relaxed),
            shape: Shape { depth, inline_bytes },
            posted: 0,
            completed: 0,
            sending: VecDeque::with_capacity(depth),
            receiving: VecDeque::with_capacity(depth),
            received: 0,
            _parents: [sends.clone(), receives.clone()],
        })
    }

    /// Names it in completions. Devices reuse numbers, and may still report a former owner's.
    pub fn key(&self) -> u32 {
        self.key
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// What the device granted.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Whether posting copies a message of this length, which frees its buffer at once.
    pub fn is_inline(&self, length: usize) -> bool {
        length <= self.shape.inline_bytes as usize
    }

    pub fn buffers_sending(&self) -> usize {
        self.sending.len()
    }

    fn get(&self) -> io::Result<*mut ibv_qp> {
        Ok(self.handle.as_ref().ok_or(io::ErrorKind::NotConnected)?.get())
    }

    fn request_id(&self, number: u64) -> u64 {
        (u64::from(self.key) << 32) | (number % RECEIVE)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        slow::call();
        // SAFETY: the queue pair is alive.
        check(unsafe { (self.library.ibv_modify_qp)(self.get()?, &mut attributes, mask) })
    }

    /// Joins it to the peer that `id` has heard from.
    pub fn start(&self, id: &Id, path: Path) -> io::Result<()> {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mask) = id.attributes_for(state)?;
            attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
            (attributes.max_rd_atomic, attributes.max_dest_rd_atomic) = (0, 0);
            (attributes.min_rnr_timer, attributes.rnr_retry) = (RNR_DELAY, RETRIES);
            attributes.path_mtu = mtu_code(path.mtu);
            attributes.timeout = path.timeout.map_or(attributes.timeout, acknowledgement_timeout);
            attributes.retry_cnt = RETRIES - u8::from(path.must_give_up);
            let class = &mut attributes.ah_attr.grh.traffic_class;
            *class = path.traffic_class.unwrap_or(*class);
            self.modify(attributes, mask)?;
        }
        Ok(())
    }

    /// Stops all traffic for good, and releases every buffer. It waits for no completion: several
    /// drivers report none for a message that was cut short.
    pub fn halt(&mut self, release: impl FnMut(Buffer)) {
        if self.modify(moving_to(IBV_QPS_RESET), IBV_QP_STATE).is_err() {
            self.handle = None;
        }
        self.completed = self.posted;
        self.received += self.receiving.len() as u64;
        let sending = self.sending.drain(..).map(|(_, buffer)| buffer);
        sending.chain(self.receiving.drain(..)).for_each(release);
    }

    /// Posts all of `works` with one doorbell. Those marked `true` report when they complete.
    /// Buffers that went inline are released at once. After an error, call [`Self::halt`].
    pub fn post(
        &mut self,
        works: &mut Vec<(Work, bool)>,
        mut release: impl FnMut(Buffer),
    ) -> io::Result<()> {
        let result = self.ring(works);
        for (work, _) in works.drain(..) {
            self.posted += 1;
            match work {
                Work::Send(None, _) | Work::EmptyWrite => {}
                Work::Send(Some(buffer), _) | Work::Write(buffer, _) => {
                    match self.is_inline(buffer.bytes().len()) {
                        true => release(buffer),
                        false => self.sending.push_back((self.posted, buffer)),
                    }
                }
            }
        }
        result
    }

    /// The caller keeps each buffer that does not go inline, whatever the result.
    fn ring(&self, works: &[(Work, bool)]) -> io::Result<()> {
        let mut chain = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; MAX_DEPTH];
        let chain = chain.get_mut(..works.len()).ok_or(io::ErrorKind::InvalidInput)?;
        let mut next = ptr::null_mut();
        for (index, (link, (work, is_signalled))) in chain.iter_mut().zip(works).enumerate().rev() {
            // SAFETY: zero is valid for every field.
            let (request, span) = link.write(unsafe { mem::zeroed() });
            let source;
            (request.opcode, source) = match work {
                Work::Send(source, None) => (IBV_WR_SEND, source.as_ref()),
                Work::Send(source, Some(tag)) => {
                    request.imm_data = tag.to_be();
                    (IBV_WR_SEND_WITH_IMM, source.as_ref())
                }
                Work::Write(source, target) => {
                    request.wr.rdma = RdmaTarget { remote_addr: target.address, rkey: target.key };
                    (IBV_WR_RDMA_WRITE, Some(source))
                }
                Work::EmptyWrite => (IBV_WR_RDMA_WRITE, None),
            };
            if let Some(source) = source {
                *span = source.filled_span();
                (request.sg_list, request.num_sge) = (span, 1);
                if self.is_inline(source.bytes().len()) {
                    request.send_flags |= IBV_SEND_INLINE;
                }
            }
            if *is_signalled {
                request.send_flags |= IBV_SEND_SIGNALED;
            }
            // A request that fails reports, signalled or not.
            request.wr_id = self.request_id(self.posted + index as u64 + 1);
            request.next = next;
            next = request;
        }
        let (pair, failed) = (self.get()?, &mut ptr::null_mut());
        // SAFETY: the chain is valid during the call, and its buffers until they are released.
        check(unsafe {
            match (
                ((*(*pair).context).ops.post_send)(pair, next, failed),
                self.library.ibv_cmd_post_send,
            ) {
                // Soft-RoCE has queued the requests, and rings with a `write`, which Linux refuses
                // once credentials have changed. libibverbs makes the same call with an `ioctl`.
                (libc::EACCES, Some(ring)) if failed.is_null() => {
                    ring(pair, ptr::null_mut(), failed)
                }
                (result, _) => result,
            }
        })
    }

    /// Releases the buffers of the request that is `done`, and of all before it. Says whether it
    /// succeeded.
    pub fn complete(&mut self, done: &Completion, release: impl FnMut(Buffer)) -> bool {
        let mut unsettled = self.completed + 1..=self.posted;
        let number = unsettled.find(|number| self.request_id(*number) == done.0.wr_id);
        let Some(number) = number.filter(|_| done.0.status == IBV_WC_SUCCESS) else {
            return false;
        };
        self.completed = number;
        let count = self.sending.partition_point(|(posted_as, _)| *posted_as <= number);
        self.sending.drain(..count).map(|(_, buffer)| buffer).for_each(release);
        true
    }

    /// Messages fill buffers in the order of posting. After an error, call [`Self::halt`].
    pub fn post_receive(&mut self, buffer: Buffer) -> io::Result<()> {
        let wr_id = self.request_id(self.received + self.receiving.len() as u64) | RECEIVE;
        let mut span = buffer.whole_span();
        self.receiving.push_back(buffer);
        let mut request =
            ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut span, num_sge: 1 };
        let pair = self.get()?;
        // SAFETY: the request is valid during the call, and its buffer until it is released.
        check(unsafe {
            ((*(*pair).context).ops.post_recv)(pair, &mut request, &mut ptr::null_mut())
        })
    }

    /// The message that has arrived, unless it failed or is not a plain one.
    pub fn take_received(&mut self, Completion(done): &Completion) -> Option<Buffer> {
        let is_next = done.wr_id == self.request_id(self.received) | RECEIVE
            && done.status == IBV_WC_SUCCESS
            && done.opcode == IBV_WC_RECV;
        let mut buffer = is_next.then(|| self.receiving.pop_front())??;
        self.received += 1;
        buffer.set_length(done.byte_len);
        Some(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_retries_fit_in_the_path_timeout() {
        let exponent = |millis| acknowledgement_timeout(Duration::from_millis(millis));
        assert_eq!([0, 150, 540, 17_200].map(exponent), [8, 12, 14, 19]);
    }
}
