//! Tells a failed path from a lost packet, and from a peer that does not read.
//!
//! The peer's kernel acknowledges bytes even while its process is stopped, until its window closes.
//! So the path is in doubt only if the window is open and nothing is acknowledged.
//! `TCP_USER_TIMEOUT` cannot tell the two apart, and never fires before the first 200 ms retry.
//!
//! A connection that has lost a segment twice waits for that retry too, and can send nothing
//! meanwhile. So a [`Probe`] on another connection of the same path settles the doubt.

use std::time::{Duration, Instant};

use super::sample::Sample;
use super::segment_limits::LEAST_BYTES;
use crate::link::ChannelId;

/// A host answers window probes at a limited rate, so one or two may go unanswered.
const UNANSWERED_PROBES_OF_A_DEAD_PATH: u8 = 4;
/// On a path that works, a silent connection gets this many timeouts: enough for two retries.
const TIMEOUTS_ON_A_LIVE_PATH: u32 = 5;
const MAX_PROBES: usize = 3;

/// A segment as large as the one that is missing, and then a small one.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub channel: ChannelId,
    pub bytes: usize,
    /// Where the large one ends in that channel's bytes.
    pub end: u64,
}

/// From the worst news to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Echo {
    Nothing,
    /// Only the small segment arrived, and not the one of this size.
    SmallOnly(usize),
    Whole,
}

impl Probe {
    /// `sample` is of the probe's own channel.
    pub fn echo(&self, sample: Sample) -> Echo {
        let has_hole = sample.selectively_acknowledged_segments > 0;
        // No path drops so small a segment for its size, so it was only lost, and the path works.
        if sample.acknowledged_bytes >= self.end || has_hole && self.bytes <= LEAST_BYTES {
            Echo::Whole
        } else if has_hole {
            Echo::SmallOnly(self.bytes)
        } else {
            Echo::Nothing
        }
    }
}

/// Chooses, of streams in order of nearness, the one to probe with. A probe that queued behind a
/// stream's own lost segment would blame the path for that.
pub fn best_witness(streams: impl Iterator<Item = (ChannelId, Sample)>) -> Option<ChannelId> {
    let risk = |it: &Sample| (it.selectively_acknowledged_segments, it.unacknowledged_segments);
    streams.min_by_key(|(_, sample)| risk(sample)).map(|(channel, _)| channel)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Everything written has been acknowledged.
    Settled,
    /// Bytes are on their way, or the peer is not reading.
    Waiting,
    /// Nothing was acknowledged since the last look.
    Silent,
    /// It has been silent for longer than an acknowledgement may be delayed: time for a probe.
    Doubtful,
    /// The path drops segments of this size, and carries small ones.
    TooLarge(usize),
    Failed,
}

/// A time in which the first unacknowledged byte stays the same.
struct Gap {
    acknowledged_bytes: u64,
    since: Instant,
    /// The count of delivered segments, which later ones still raise, and when it last rose.
    delivered: (u32, Instant),
    doubted_at: Option<Instant>,
    probes: Vec<Probe>,
}

#[derive(Default)]
pub struct Health {
    gap: Option<Gap>,
}

impl Health {
    pub fn is_in_doubt(&self) -> bool {
        self.gap.as_ref().is_some_and(|gap| gap.doubted_at.is_some())
    }

    pub fn probes(&self) -> &[Probe] {
        self.gap.as_ref().map_or(&[], |gap| &gap.probes)
    }

    /// A probe can be lost too, so a few are sent while none has had any `echo`.
    pub fn wants_probe(&self, echo: Echo) -> bool {
        self.is_in_doubt() && echo == Echo::Nothing && self.probes().len() < MAX_PROBES
    }

    pub fn await_echo(&mut self, probe: Probe) {
        self.gap.iter_mut().for_each(|gap| gap.probes.push(probe));
    }

    pub fn judge(
        &mut self,
        sample: Sample,
        echo: Echo,
        now: Instant,
        timeout: Duration,
    ) -> Verdict {
        let Sample { acknowledged_bytes, delivered_segments, .. } = sample;
        let previous = self.gap.take().filter(|gap| gap.acknowledged_bytes == acknowledged_bytes);
        let is_in_flight = sample.unacknowledged_segments > 0;
        if !is_in_flight && sample.unsent_bytes == 0 {
            return Verdict::Settled;
        }
        let needed = if is_in_flight { 1 } else { sample.unsent_bytes.min(sample.segment_bytes) };
        if sample.window_bytes < needed {
            let is_dead = sample.probes >= UNANSWERED_PROBES_OF_A_DEAD_PATH;
            return if is_dead { Verdict::Failed } else { Verdict::Waiting };
        }
        let delivered = (delivered_segments, now);
        let Some(gap) = previous else {
            self.gap = Some(Gap {
                acknowledged_bytes,
                since: now,
                delivered,
                doubted_at: None,
                probes: Vec::new(),
            });
            return Verdict::Waiting;
        };
        let gap = self.gap.insert(gap);
        if gap.delivered.0 != delivered_segments {
            gap.delivered = delivered;
        }
        gap.judge(echo, now, timeout, sample.round_trip())
    }
}

impl Gap {
    fn judge(&mut self, echo: Echo, now: Instant, timeout: Duration, trip: Duration) -> Verdict {
        let Some(doubted_at) = self.doubted_at else {
            if now - self.since < timeout / 3 + 2 * trip {
                return Verdict::Silent;
            }
            self.doubted_at = Some(now);
            return Verdict::Doubtful;
        };
        // The bytes were written up to one look before they were first seen.
        let allowance = timeout * 5 / 6 + 3 * trip;
        // However late this thread ran, the probe gets its time.
        if now - doubted_at < timeout / 3 + trip || now - self.since < allowance {
            return Verdict::Silent;
        }
        let silence = now - self.delivered.1;
        match echo {
            Echo::SmallOnly(bytes) => Verdict::TooLarge(bytes),
            Echo::Nothing if silence >= allowance => Verdict::Failed,
            Echo::Whole if silence >= allowance + timeout * (TIMEOUTS_ON_A_LIVE_PATH - 1) => {
                Verdict::Failed
            }
            Echo::Nothing | Echo::Whole => Verdict::Silent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(150);

    /// The verdicts of looks at these milliseconds.
    fn verdicts<const N: usize>(
        looks: [u32; N],
        echo: Echo,
        sample_at: impl Fn(u32) -> Sample,
    ) -> [Verdict; N] {
        let (mut health, start) = (Health::default(), Instant::now());
        let at = |look: u32| start + Duration::from_millis(look.into());
        looks.map(|look| health.judge(sample_at(look), echo, at(look), TIMEOUT))
    }

    fn open_window() -> Sample {
        Sample { window_bytes: 65_535, segment_bytes: 1448, ..Sample::default() }
    }

    fn lost() -> Sample {
        Sample { unacknowledged_segments: 1, ..open_window() }
    }

    #[test]
    fn unanswered_or_unsendable_bytes_fail_the_path() {
        for sample in [lost(), Sample { unsent_bytes: 4, ..open_window() }] {
            let found = verdicts([0, 25, 50, 100, 125], Echo::Nothing, |_| sample);
            assert_eq!(found, [Waiting, Silent, Doubtful, Silent, Failed]);
        }
    }

    #[test]
    fn a_late_look_still_waits_for_its_probe() {
        let found = verdicts([0, 900, 925, 950], Echo::Nothing, |_| lost());
        assert_eq!(found, [Waiting, Doubtful, Silent, Failed]);
    }

    #[test]
    fn a_path_that_carries_the_probe_gets_two_retries() {
        let found = verdicts([0, 50, 700, 725], Echo::Whole, |_| lost());
        assert_eq!(found, [Waiting, Doubtful, Silent, Failed]);
    }

    #[test]
    fn a_path_that_drops_only_the_large_probe_needs_smaller_segments() {
        let found = verdicts([0, 50, 100, 125], Echo::SmallOnly(1448), |_| lost());
        assert_eq!(found, [Waiting, Doubtful, Silent, TooLarge(1448)]);
    }

    #[test]
    fn only_a_large_probe_is_taken_to_be_too_large() {
        let holed = Sample { selectively_acknowledged_segments: 1, ..lost() };
        let echo = |bytes| Probe { channel: ChannelId(1), bytes, end: 9000 }.echo(holed);
        assert_eq!([12, 1448].map(echo), [Echo::Whole, Echo::SmallOnly(1448)]);
    }

    #[test]
    fn a_stream_with_losses_of_its_own_is_the_last_to_be_probed_with() {
        let holed = Sample { selectively_acknowledged_segments: 1, ..lost() };
        let best = |samples: &[Sample]| best_witness((0..).map(ChannelId).zip(samples.to_vec()));
        assert_eq!(best(&[holed, lost(), open_window(), open_window()]), Some(ChannelId(2)));
        assert_eq!(best(&[holed, lost()]), Some(ChannelId(1)));
    }

    #[test]
    fn a_busy_path_that_delivers_is_well() {
        let in_order = |look: u32| Sample { acknowledged_bytes: look.into(), ..lost() };
        assert_eq!(verdicts([0, 100, 200], Echo::Nothing, in_order), [Waiting; 3]);
        let behind_a_gap = |look| Sample { delivered_segments: look, ..lost() };
        assert!(!verdicts([0, 100, 200, 900], Echo::Nothing, behind_a_gap).contains(&Failed));
    }

    #[test]
    fn a_closed_window_fails_only_when_its_probes_go_unanswered() {
        let stopped = Sample { unsent_bytes: 9000, window_bytes: 100, ..open_window() };
        assert_eq!(verdicts([0, 100, 200], Echo::Nothing, |_| stopped), [Waiting; 3]);
        assert_eq!(verdicts([0], Echo::Nothing, |_| Sample { probes: 4, ..stopped }), [Failed]);
    }
}
