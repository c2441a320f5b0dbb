//! Every counter, under the name that JSON and Prometheus show.

macro_rules! counters {
    ($($kind:ident $variant:ident $name:literal $help:literal)*) => {
        /// A counter's place in the statistics page is its place here, so new ones go last.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Counter {
            $(#[doc = $help] $variant,)*
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub fn help(self) -> &'static str {
                match self { $(Self::$variant => $help),* }
            }

            /// A gauge is a present level; the others only grow.
            pub fn is_gauge(self) -> bool {
                match self { $(Self::$variant => stringify!($kind) == "gauge"),* }
            }
        }
    };
}

counters! {
    total TxBytes "tx_bytes" "Payload bytes sent over a link."
    total TxShm "tx_shm" "Datagrams sent through shared memory."
    total TxVerbs "tx_verbs" "Datagrams sent over verbs."
    total TxTcp "tx_tcp" "Datagrams sent over TCP."
    total RxBytes "rx_bytes" "Payload bytes received over a link."
    total RxShm "rx_shm" "Datagrams read that came through shared memory."
    total RxVerbs "rx_verbs" "Datagrams received over verbs."
    total RxTcp "rx_tcp" "Datagrams received over TCP."
    total RxKernel "rx_kernel" "Datagrams that a routed socket read from kernel UDP."
    total TxPkts "tx_pkts" "Datagrams sent over any link."
    total RxPkts "rx_pkts" "Datagrams received over any link."
    gauge Nports "nports" "Routed sockets held."
    gauge Nsessions "nsessions" "Sessions open."
    total TxErrors "tx_errors" "Channels that failed."
    gauge RxPktsPending "rx_pkts_pending" "Datagrams of which only some segments have arrived."
    total RxErrors "rx_errors" "Malformed packets, door messages and inboxes."
    total TxAcks "tx_acks" "Acknowledgements sent on their own."
    total PostRecvBufCalled "post_recv_buf_called" "Refills of a verbs receive pool."
    total PostedSends "posted_sends" "Requests posted to verbs send queues."
    total StallsTriggered "stalls_triggered" "Deliveries that filled a socket."
    total StallsSent "stalls_sent" "Stalls told to peers."
    total UnstallsTriggered "unstalls_triggered" "Stalled sockets that drained."
    total UnstallsSent "unstalls_sent" "Ends of stalls told to peers."
    total StallsRecvd "stalls_recvd" "Stalls told by peers."
    total UnstallsRecvd "unstalls_recvd" "Ends of stalls told by peers."
    total StallsIgnored "stalls_ignored" "Stalls of ports that were stalled already."
    total Enobufs "enobufs" "Sends refused with ENOBUFS."
    total Ewouldblocks "ewouldblocks" "Sends refused with EAGAIN."
    total Failovers "failovers" "Sessions moved to another path."
    gauge PortQuota "port_quota" "Bytes that the socket set up last may queue before it stalls."
    total PortQuotaAdjusted "port_quota_adjusted" "Changes of a socket's quota."
    total FallbackNoSocket "fallback_no_socket" "Sent by kernel UDP: nobody holds the port."
    total FallbackNoEngine "fallback_no_engine" "Sent by kernel UDP: the receiver is not routed."
    total FallbackUnheard "fallback_unheard" "Sent by kernel UDP: no hook sees the receiver read."
    total FallbackUntrusted "fallback_untrusted" "Sent by kernel UDP: an end could not prove its port."
    total FallbackNotAPeer "fallback_not_a_peer" "Sent by kernel UDP: the host is outside KEELGRAM_PEERS."
    total FallbackNoLink "fallback_no_link" "Sent by kernel UDP: no allowed link reaches the receiver."
    total FallbackRefused "fallback_refused" "Sent by kernel UDP: the session was refused."
    total FallbackResources "fallback_resources" "Sent by kernel UDP: out of descriptors, memory or threads."
    total FallbackUnsupported "fallback_unsupported" "Sent by kernel UDP: a filter or option needs the kernel."
    total LostNoSocket "lost_no_socket" "Datagrams lost: no such socket."
    total LostPeerDied "lost_peer_died" "Datagrams lost, or not known to have arrived: the peer died."
    total LostStallTimeout "lost_stall_timeout" "Datagrams dropped: the port stayed stalled."
    total LostLinger "lost_linger" "Datagrams unacknowledged when the linger expired."
    total LostUntrusted "lost_untrusted" "Datagrams dropped: the sender could not prove its source."
    total LostCancelled "lost_cancelled" "RDS messages cancelled before they were acknowledged."
    total LostNoLink "lost_no_link" "Datagrams lost: no link could carry them, and kernel UDP was not to be had."
    total TxSegments "tx_segments" "Packets sent on data channels."
    total Resent "resent" "Datagrams sent again because their connection failed."
    total Duplicates "duplicates" "Datagrams that arrived again and were not delivered again."
    total Bounces "bounces" "Flows sent back because their socket was full or had moved."
    total StallAllSent "stall_all_sent" "Times that receive memory ran short, and senders were held back."
    total HeartbeatsSent "heartbeats_sent" "Tests of an idle path."
    total DiscoverySent "discovery_sent" "Discovery messages sent."
    total SessionsOpened "sessions_opened" "Sessions that connected."
    total SessionsClosed "sessions_closed" "Sessions that ended."
    total Failbacks "failbacks" "Sessions that returned to a better path."
    total RefusedByPeer "refused_by_peer" "Sessions that a peer refused."
    total RefusedVersion "refused_version" "Refused: the peer speaks another protocol version."
    total RefusedKey "refused_key" "Refused: the peer did not prove the key."
    total RefusedNotAPeer "refused_not_a_peer" "Refused: the host is outside KEELGRAM_PEERS."
    total RefusedSessionLimit "refused_session_limit" "Refused: KEELGRAM_MAX_SESSIONS is reached."
    total RefusedHandshakeLimit "refused_handshake_limit" "Refused: too many handshakes are half open."
    total RefusedDiscoveryRate "refused_discovery_rate" "Refused: too many discovery messages."
    total RefusedFlowLimit "refused_flow_limit" "Refused: too many pairs of sockets."
    total RefusedReassembly "refused_reassembly" "Sent back for now: no memory to reassemble a datagram."
    total RdsSendQueued "rds_send_queued" "RDS messages accepted from the program."
    total RdsRecvQueued "rds_recv_queued" "RDS messages queued on a socket."
    total RdsRecvDelivered "rds_recv_delivered" "RDS messages read by the program."
    total RdsPings "rds_pings" "RDS pings answered."
    total HalfOpenDropped "half_open_dropped" "TCP connections dropped before they asked for a session."
    total Allocations "allocations" "Calls of the library's allocator, as of exit."
    total LostNoWait "lost_no_wait" "Datagrams dropped: the socket was full, and a port is in KEELGRAM_NO_WAIT_PORTS."
    total LostOwnSocket "lost_own_socket" "Datagrams dropped: the socket was full, and its only reader was busy sending."
    total LostNoRoom "lost_no_room" "Datagrams dropped: a sender left more at the door than the inbox holds."
    total LostExiting "lost_exiting" "Datagrams lost: they arrived while their socket's only holder was exiting."
    total LostUnheard "lost_unheard" "Datagrams lost: routed to a socket that io_uring then read, and not to be handed to the kernel."
    total Absorbed "absorbed" "Datagrams moved from a kernel socket to its inbox, under KEELGRAM_ABSORB."
    total LostOverflow "lost_overflow" "Datagrams that a kernel socket dropped in spite of KEELGRAM_ABSORB, as when the inbox is full too."
    total GroupJoins "group_joins" "Members that this process's feeds have taken on."
    total GroupCopies "group_copies" "Datagrams of feeds sent to one engine over its session, other than repairs."
    total GroupMulticasts "group_multicasts" "Datagrams of feeds sent once for all engines, over verbs."
    total GroupRepairs "group_repairs" "Datagrams of feeds sent to an engine that had missed them."
    total GroupKernelCopies "group_kernel_copies" "Datagrams of feeds that the kernel sent too, for plain members."
    total GroupLeftBehind "group_left_behind" "Members on other hosts that a feed stopped waiting for."
    total ShardMoves "shard_moves" "Sockets that a busy thread took to sessions of its own."
}
