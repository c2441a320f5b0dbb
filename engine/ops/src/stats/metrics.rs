//! The counter under which each of the protocol's counts and reasons is shown.

use keelgram_proto::group::GroupMetric;
use keelgram_proto::{Fallback, LinkKind, Loss, Metric, Refusal};

use super::Counter;

impl From<Fallback> for Counter {
    #[inline]
    fn from(reason: Fallback) -> Self {
        match reason {
            Fallback::NoSocket => Self::FallbackNoSocket,
            Fallback::NoEngine => Self::FallbackNoEngine,
            Fallback::ReaderUnseen => Self::FallbackUnheard,
            Fallback::Untrusted => Self::FallbackUntrusted,
            Fallback::NotAPeer => Self::FallbackNotAPeer,
            Fallback::NoLink => Self::FallbackNoLink,
            Fallback::Refused => Self::FallbackRefused,
            Fallback::Resources => Self::FallbackResources,
            Fallback::Unsupported => Self::FallbackUnsupported,
        }
    }
}

impl From<Loss> for Counter {
    #[inline]
    fn from(reason: Loss) -> Self {
        match reason {
            Loss::NoSocket => Self::LostNoSocket,
            Loss::PeerDied => Self::LostPeerDied,
            Loss::StallTimeout => Self::LostStallTimeout,
            Loss::Linger => Self::LostLinger,
            Loss::Untrusted => Self::LostUntrusted,
            Loss::Cancelled => Self::LostCancelled,
            Loss::NoLink => Self::LostNoLink,
            Loss::NoWait => Self::LostNoWait,
            Loss::OwnSocket => Self::LostOwnSocket,
            Loss::NoRoom => Self::LostNoRoom,
            Loss::ReaderUnseen => Self::LostUnheard,
            Loss::Exiting => Self::LostExiting,
        }
    }
}

impl From<Refusal> for Counter {
    #[inline]
    fn from(reason: Refusal) -> Self {
        match reason {
            Refusal::Version => Self::RefusedVersion,
            Refusal::Key => Self::RefusedKey,
            Refusal::NotAPeer => Self::RefusedNotAPeer,
            Refusal::SessionLimit => Self::RefusedSessionLimit,
            Refusal::HandshakeLimit => Self::RefusedHandshakeLimit,
            Refusal::DiscoveryRate => Self::RefusedDiscoveryRate,
            Refusal::FlowLimit => Self::RefusedFlowLimit,
            Refusal::Reassembly => Self::RefusedReassembly,
        }
    }
}

impl From<GroupMetric> for Counter {
    fn from(metric: GroupMetric) -> Self {
        match metric {
            GroupMetric::Copies => Self::GroupCopies,
            GroupMetric::Multicasts => Self::GroupMulticasts,
            GroupMetric::Repairs => Self::GroupRepairs,
            GroupMetric::Joins => Self::GroupJoins,
            GroupMetric::LeftBehind => Self::GroupLeftBehind,
            GroupMetric::Lost(reason) => reason.into(),
            GroupMetric::Malformed => Self::RxErrors,
        }
    }
}

impl From<Metric> for Counter {
    #[inline]
    fn from(metric: Metric) -> Self {
        match metric {
            Metric::Sent(LinkKind::Verbs) => Self::TxVerbs,
            Metric::Sent(LinkKind::Tcp) => Self::TxTcp,
            Metric::Sent(LinkKind::Shm) => Self::TxShm,
            Metric::SentBytes => Self::TxBytes,
            Metric::FellBack(reason) => reason.into(),
            Metric::Lost(reason) => reason.into(),
            Metric::Refused(reason) => reason.into(),
            Metric::RefusedByPeer => Self::RefusedByPeer,
            Metric::Malformed => Self::RxErrors,
            Metric::Segments => Self::TxSegments,
            Metric::Acks => Self::TxAcks,
            Metric::Resent => Self::Resent,
            Metric::Duplicates => Self::Duplicates,
            Metric::Bounces => Self::Bounces,
            Metric::Heartbeats => Self::HeartbeatsSent,
            Metric::DiscoveryMessages => Self::DiscoverySent,
            Metric::Pings => Self::RdsPings,
            Metric::StallsSent => Self::StallsSent,
            Metric::UnstallsSent => Self::UnstallsSent,
            Metric::StallsReceived => Self::StallsRecvd,
            Metric::UnstallsReceived => Self::UnstallsRecvd,
            Metric::StallsRepeated => Self::StallsIgnored,
            Metric::MemoryShortages => Self::StallAllSent,
            Metric::SessionsOpened => Self::SessionsOpened,
            Metric::SessionsClosed => Self::SessionsClosed,
            Metric::FailedConnections => Self::TxErrors,
            Metric::Failovers => Self::Failovers,
            Metric::Failbacks => Self::Failbacks,
        }
    }
}
