//! Compares a run with the library to one without.

use harness::Skip;

use crate::findings::{Finding, confirm, insist, several_at_once, suspect};
use crate::run::Outcome;
use crate::setup::{Fault, Link, Reader, Setup};

/// How much later than kernel UDP the bystander may be served. The benchmark measures how much.
const STARVED_MS: u64 = 300;
/// The same where the library has to find a fault and step aside.
const STARVED_BY_A_FAULT_MS: u64 = 700;

impl Setup {
    /// Says how the library was worse than kernel UDP, or failed `also`.
    pub fn compare(
        &self,
        also: impl Fn(&Outcome) -> Result<(), Finding>,
    ) -> Result<Option<String>, Skip> {
        confirm(|| {
            let (plain, routed) = (self.run(false)?, self.run(true)?);
            let verdict = order(&routed)
                .and_then(|()| self.deliveries(&plain, &routed))
                .and_then(|()| self.path(&routed))
                .and_then(|()| self.delay(&plain, &routed))
                .and_then(|()| also(&routed));
            Ok((verdict, format!("{self:?}\n--- kernel UDP\n{plain}\n--- the library\n{routed}")))
        })
    }

    fn deliveries(&self, plain: &Outcome, routed: &Outcome) -> Result<(), Finding> {
        let used_kernel = routed.counted("fallback_") > 0;
        // A kernel socket that is never read keeps the first to come, whoever sent them.
        let is_first_come = self.reader == Reader::Stuck && routed.crowd.counter("tx_pkts") == 0;
        let counts = |run: &Outcome| {
            let rivals = if is_first_come { run.server.field("nuisance_received") } else { 0 };
            [
                ("the crowd's datagrams", run.server.field("crowd_received") + rivals),
                ("the crowd's replies", run.crowd.field("crowd_received")),
                ("the bystander's datagrams", run.server.field("bystander_received")),
                ("the bystander's replies", run.bystander.field("bystander_received")),
            ]
        };
        // Where kernel UDP carried both runs and lost in both, chance decides which lost more.
        let is_lottery = used_kernel && (plain.overflows > 0 || self.fault == Some(Fault::Loss));
        for ((what, without), (_, with)) in counts(plain).into_iter().zip(counts(routed)) {
            let least = if is_lottery { without - without / 5 } else { without };
            let check = if used_kernel { suspect } else { insist };
            check(with >= least, format!("{with} of {what} arrived, and {without} by kernel UDP"))?;
        }
        Ok(())
    }

    /// A library that always stepped aside would pass every other check.
    fn path(&self, routed: &Outcome) -> Result<(), Finding> {
        // A firewall that waits for a late reader may go up after the last datagram.
        if self.reader == Reader::Late
            && matches!(self.fault, Some(Fault::Firewall(firewall)) if firewall.is_late)
        {
            return Ok(());
        }
        // A host whose engines are all silent cannot be told from one that has none.
        let is_silent = self.reader == Reader::Late
            || self.fault == Some(Fault::Neighbour { is_stopped: true });
        if self.is_firewalled() {
            let reason = if is_silent { "fallback_no_" } else { "fallback_no_link" };
            return suspect(routed.counted(reason) > 0, format!("no {reason}"));
        }
        if self.link == Link::Tcp && is_silent {
            return Ok(());
        }
        let counter = if self.link == Link::Tcp { "tx_tcp" } else { "tx_shm" };
        let strays = routed.bystander.counter_sum("fallback_");
        let is_carried = routed.crowd.counter(counter) > 0 && routed.bystander.counter(counter) > 0;
        suspect(is_carried && strays == 0, format!("the kernel carried what {counter} should"))
    }

    fn delay(&self, plain: &Outcome, routed: &Outcome) -> Result<(), Finding> {
        let margin = if self.fault.is_some() { STARVED_BY_A_FAULT_MS } else { STARVED_MS };
        let (without, with) = (plain.bystander_delay_ms(), routed.bystander_delay_ms());
        let is_served = with <= without + margin + 4 * routed.machine_delay_ms;
        suspect(is_served, format!("the bystander waited {with} ms, and {without} by kernel UDP"))
    }
}

fn order(routed: &Outcome) -> Result<(), Finding> {
    let is_ordered = routed.all().iter().all(|output| output.field("disordered") == 0);
    insist(
        is_ordered && !routed.nuisance_log.contains("came after"),
        "a datagram was repeated or reordered",
    )
}

/// Requires each set-up to be no worse than kernel UDP, and to pass `also`.
pub fn assert_no_worse(
    setups: impl IntoIterator<Item = Setup>,
    also: impl Fn(&Outcome) -> Result<(), Finding> + Sync,
) {
    let setups: Vec<_> = setups.into_iter().collect();
    let found = several_at_once(setups.len(), 3, |at| setups[at].compare(&also));
    let found = harness::require!(found);
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}
