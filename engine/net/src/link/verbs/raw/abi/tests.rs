use std::io::Write;
use std::mem::{MaybeUninit, offset_of};
use std::process::{Command, Stdio};

use super::*;

fn size_at<T>(_: *const T) -> usize {
    size_of::<T>()
}

/// Conditions in C: how each structure's size there compares with ours, and where its fields are.
macro_rules! layouts {
    ($($name:ident $relation:tt { $($($field:ident).+),* })*) => {
        vec![$(
            format!("sizeof(struct {}) {} {}", stringify!($name), stringify!($relation), size_of::<$name>()),
            $({
                let (name, field) = (stringify!($name), stringify!($($field).+));
                let room = MaybeUninit::<$name>::uninit();
                // SAFETY: the place is inside `room`, and is not read.
                let size = size_at(unsafe { &raw const (*room.as_ptr()).$($field).+ });
                let offset = offset_of!($name, $($field).+);
                format!("offsetof(struct {name}, {field}) == {offset} && sizeof(((struct {name} *)0)->{field}) == {size}")
            },)*
        )*]
    };
}

#[test]
fn every_size_offset_and_constant_is_the_headers() {
    let layouts = layouts! {
        ibv_device >= { transport_type, name }
        ibv_context >= { device, ops, cmd_fd, async_fd }
        ibv_context_ops == { poll_cq, req_notify_cq, post_send, post_recv }
        ibv_device_attr == { max_cqe }
        ibv_port_attr >= { state, active_mtu, link_layer, flags }
        ibv_async_event == { element, event_type }
        ibv_pd >= { context }
        ibv_ah >= { context }
        ibv_mr >= { lkey, rkey }
        ibv_comp_channel >= { fd }
        ibv_cq >= { context }
        ibv_wc == { wr_id, status, opcode, byte_len, imm_data, qp_num, src_qp, wc_flags }
        ibv_qp >= { context, qp_num }
        ibv_qp_cap == { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr == { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
        ibv_ah_attr == { grh, grh.dgid, grh.hop_limit, grh.traffic_class, dlid }
        ibv_qp_attr == {
            qp_state, path_mtu, qkey, sq_psn, qp_access_flags, ah_attr, max_rd_atomic,
            max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
        }
        ibv_sge == { addr, length, lkey }
        ibv_recv_wr == { wr_id, next, sg_list, num_sge }
        ibv_send_wr == {
            wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, wr, wr.rdma.remote_addr,
            wr.rdma.rkey, wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey
        }
        rdma_event_channel >= { fd }
        rdma_cm_id >= {
            verbs, context, route, route.addr.src_storage, route.addr.dst_storage, port_num
        }
        rdma_conn_param == {
            private_data, private_data_len, responder_resources, initiator_depth, flow_control,
            retry_count, rnr_retry_count, srq, qp_num
        }
        rdma_ud_param == { private_data, private_data_len, ah_attr, qp_num, qkey }
        rdma_cm_event == { id, event, status, param.conn, param.ud }
    };
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    for condition in layouts.into_iter().chain(constants) {
        source += &format!("_Static_assert({condition}, {condition:?});\n");
    }
    let mut compiler = Command::new("cc");
    let compiler = compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().expect("a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the compiler says what differs, or is missing");
}
