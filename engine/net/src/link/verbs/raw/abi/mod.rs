//! The parts of rdma-core's binary interface that the link uses, under their C names.
//!
//! They are written out so that building needs neither its headers nor libclang. A test checks every
//! size, offset and constant against the headers. Fields that start with `_` only keep places. An
//! object that only rdma-core allocates stops after its last field of interest.

#![allow(non_camel_case_types, dead_code)]

#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 2;
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_STATE: c_int = 1;
    IBV_QPS_RESET: u32 = 0;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UD: u32 = 4;
    IBV_SEND_SIGNALED: u32 = 2;
    IBV_SEND_INLINE: u32 = 8;
    IBV_TRANSPORT_UNKNOWN: c_int = -1;
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_RECV: u32 = 128;
    IBV_WC_WITH_IMM: u32 = 2;
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
    RDMA_CM_EVENT_REJECTED: u32 = 8;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
    RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;
    RDMA_CM_EVENT_MULTICAST_JOIN: u32 = 12;
    RDMA_CM_EVENT_MULTICAST_ERROR: u32 = 13;
    RDMA_CM_EVENT_TIMEWAIT_EXIT: u32 = 15;
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_PS_TCP: u32 = 0x106;
    RDMA_PS_UDP: u32 = 0x111;
}

#[repr(C)]
pub struct ibv_device {
    _ops: [usize; 2],
    _node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64],
}

#[repr(C)]
pub struct ibv_context {
    pub device: *mut ibv_device,
    pub ops: ibv_context_ops,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
}

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// The driver's own functions. The headers call them from inline code, so no library exports them.
#[repr(C)]
pub struct ibv_context_ops {
    _first: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    _middle: [usize; 12],
    pub post_send: Post<ibv_send_wr>,
    pub post_recv: Post<ibv_recv_wr>,
    _last: [usize; 5],
}

#[repr(C)]
pub struct ibv_device_attr {
    _first: [u64; 16],
    _max_cq: c_int,
    pub max_cqe: c_int,
    _last: [u64; 12],
}

/// As far as the exported `ibv_query_port` fills it in.
#[repr(C)]
pub struct ibv_port_attr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    _middle: [u8; 34],
    pub link_layer: u8,
    pub flags: u8,
}

#[repr(C)]
pub struct ibv_async_event {
    /// A pointer to the object, or a port's number.
    pub element: *mut c_void,
    pub event_type: u32,
}

#[repr(C)]
pub struct ibv_pd {
    pub context: *mut ibv_context,
}

#[repr(C)]
pub struct ibv_ah {
    pub context: *mut ibv_context,
}

#[repr(C)]
pub struct ibv_mr {
    _first: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct ibv_comp_channel {
    _context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct ibv_cq {
    pub context: *mut ibv_context,
}

#[repr(C)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    _vendor_err: u32,
    pub byte_len: u32,
    /// Big-endian.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    _last: [u16; 3],
}

#[repr(C)]
pub struct ibv_qp {
    pub context: *mut ibv_context,
    _owners: [usize; 5],
    _handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct ibv_qp_init_attr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_global_route {
    pub dgid: [u64; 2],
    _middle: [u8; 5],
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    _last: [u8; 5],
}

#[repr(C)]
pub struct ibv_qp_attr {
    pub qp_state: u32,
    _cur_qp_state: u32,
    pub path_mtu: u32,
    _path_mig_state: u32,
    pub qkey: u32,
    _rq_psn: u32,
    pub sq_psn: u32,
    _dest_qp_num: u32,
    pub qp_access_flags: u32,
    _cap: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    _alt_ah_attr: ibv_ah_attr,
    _middle: [u8; 6],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    _last: [u8; 7],
}

#[repr(C)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

#[repr(C)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    pub next: *mut ibv_send_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    /// Big-endian.
    pub imm_data: u32,
    pub wr: SendTarget,
    _last: [u64; 7],
}

#[repr(C)]
pub union SendTarget {
    pub rdma: RdmaTarget,
    pub ud: DatagramTarget,
    _atomic: [u64; 4],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[repr(C)]
pub struct rdma_event_channel {
    pub fd: c_int,
}

#[repr(C)]
pub struct rdma_addr {
    pub src_storage: libc::sockaddr_storage,
    pub dst_storage: libc::sockaddr_storage,
    _last: [u64; 5],
}

#[repr(C)]
pub struct rdma_route {
    pub addr: rdma_addr,
    _last: [usize; 2],
}

#[repr(C)]
pub struct rdma_cm_id {
    pub verbs: *mut ibv_context,
    _channel: usize,
    pub context: *mut c_void,
    _qp: usize,
    pub route: rdma_route,
    _ps: u32,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct rdma_conn_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct rdma_ud_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub ah_attr: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

#[repr(C)]
pub union EventParameters {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
}

#[repr(C)]
pub struct rdma_cm_event {
    pub id: *mut rdma_cm_id,
    _listen_id: usize,
    pub event: u32,
    pub status: c_int,
    pub param: EventParameters,
}
