//! Set-ups drawn from seeds.

use harness::{knob, require};

use crate::findings::several_at_once;
use crate::setup::Setup;

#[test]
fn seeds() {
    let (first, count) = (knob("ABI_SEED", 0), knob("ABI_SETUPS", 12) as usize);
    let threads = knob("ABI_SETUPS_AT_ONCE", 3) as usize;
    let failed = require!(several_at_once(count, threads, |at| {
        let seed = first + at as u64;
        let found = Setup::from_seed(seed).compare(|_| Ok(()))?;
        Ok(found.map(|what| {
            eprintln!("=== seed {seed}: {what}");
            seed.to_string()
        }))
    }));
    assert!(failed.is_empty(), "ABI_SETUPS=1 and ABI_SEED replay these: {}", failed.join(" "));
    eprintln!("{count} set-ups passed");
}
