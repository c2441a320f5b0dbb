//! The queue and the doorbell under `loom`, which tries the interleavings and the stale reads.

use loom::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Mutex};
use loom::thread::{JoinHandle, spawn};

use crate::doorbell::{Doorbell, EventFd};
use crate::queue::{Queue, Rejected};
use crate::word::Word;

impl Word for AtomicU64 {
    fn get(&self) -> u64 {
        self.load(SeqCst)
    }

    fn set(&self, value: u64) {
        self.store(value, Release);
    }

    fn replace(&self, expected: u64, value: u64) -> bool {
        let replaced = self.compare_exchange(expected, value, SeqCst, SeqCst).is_ok();
        // loom gives sequential consistency to fences only.
        fence(SeqCst);
        replaced
    }
}

/// An eventfd, whose calls the kernel orders.
impl EventFd for Mutex<bool> {
    fn notify(&self) {
        *self.lock().unwrap() = true;
    }

    fn clear(&self) {
        *self.lock().unwrap() = false;
    }
}

struct Model {
    entries: Vec<AtomicU64>,
    head: AtomicU64,
    tail_hint: AtomicU64,
    head_seen: AtomicU64,
    records: [AtomicU64; 4],
    doorbell: AtomicU64,
    eventfd: Mutex<bool>,
}

impl Model {
    fn queue(&self) -> Queue<'_, AtomicU64> {
        let Self { entries, head, tail_hint, head_seen, .. } = self;
        Queue { entries, head, tail_hint, head_seen }
    }

    fn doorbell(&self) -> Doorbell<'_, AtomicU64, Mutex<bool>> {
        Doorbell { state: &self.doorbell, eventfd: &self.eventfd }
    }

    /// Datagram `number` has that place, that length and that content.
    fn write(&self, number: usize) -> Result<(), Rejected> {
        self.records[number].store(number as u64, Relaxed);
        self.queue().publish(number, number, |_| true).map(drop)
    }

    fn write_and_notify(&self, number: usize) {
        self.write(number).unwrap();
        self.doorbell().notify_if_armed();
    }

    fn read(&self) -> Option<usize> {
        let slot = self.queue().front()?;
        let content = self.records[slot.place].load(Relaxed) as usize;
        self.queue().take(slot).then(|| {
            assert_eq!((slot.bytes, content), (slot.place, slot.place));
            content
        })
    }

    fn read_all(&self) -> Vec<usize> {
        std::iter::from_fn(|| self.read()).collect()
    }

    fn has_data(&self) -> bool {
        self.queue().front().is_some()
    }

    fn may_sleep(&self) -> bool {
        self.doorbell().clear_and_arm(|| self.has_data())
    }

    fn is_readable(&self) -> bool {
        *self.eventfd.lock().unwrap()
    }
}

fn check(entries: usize, test: fn(&Arc<Model>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let word = || AtomicU64::new(0);
        test(&Arc::new(Model {
            entries: (0..entries).map(|_| word()).collect(),
            head: word(),
            tail_hint: word(),
            head_seen: word(),
            records: [(); 4].map(|()| word()),
            doorbell: word(),
            eventfd: Mutex::new(false),
        }));
    });
}

fn beside<R: 'static>(model: &Arc<Model>, work: fn(&Model) -> R) -> JoinHandle<R> {
    let model = Arc::clone(model);
    spawn(move || work(&model))
}

#[test]
fn two_writers_publish_everything_once_and_in_order() {
    check(4, |model| {
        let other = beside(model, |model| model.write(3).unwrap());
        model.write(1).and_then(|()| model.write(2)).unwrap();
        let mut read = Vec::from_iter(model.read());
        other.join().unwrap();
        read.extend(model.read_all());
        assert!([[1, 2, 3], [1, 3, 2], [3, 1, 2]].iter().any(|order| read == order), "{read:?}");
    });
}

#[test]
fn two_readers_take_each_datagram_once() {
    check(4, |model| {
        model.write(1).unwrap();
        let other = beside(model, Model::read);
        model.write(2).unwrap();
        let mut read = Vec::from_iter(model.read());
        read.extend(other.join().unwrap());
        read.extend(model.read_all());
        read.sort_unstable();
        assert_eq!(read, [1, 2]);
    });
}

#[test]
fn a_writer_that_laps_the_ring_overwrites_nothing_unread() {
    check(2, |model| {
        let reader = beside(model, |model| [model.read(), model.read()]);
        let written = Vec::from_iter((1..=3).filter(|&number| model.write(number).is_ok()));
        let mut read = Vec::from_iter(reader.join().unwrap().into_iter().flatten());
        read.extend(model.read_all());
        assert_eq!(read, written);
    });
}

#[test]
fn a_reader_never_sleeps_through_a_datagram() {
    check(4, |model| {
        let writer =
            beside(model, |model| (1..=2).for_each(|number| model.write_and_notify(number)));
        model.may_sleep();
        let (taken, sleeps) = (model.read_all().len(), model.may_sleep());
        writer.join().unwrap();
        assert!(!sleeps || taken == 2 || model.is_readable());
    });
}

#[test]
fn one_reader_never_clears_the_doorbell_on_another() {
    check(4, |model| {
        let writer = beside(model, |model| model.write_and_notify(1));
        let other = beside(model, Model::may_sleep);
        let sleeps = model.may_sleep() | other.join().unwrap();
        writer.join().unwrap();
        assert!(!sleeps || model.is_readable());
    });
}

#[test]
fn a_slow_writer_never_disarms_a_newer_sleep() {
    check(4, |model| {
        assert!(model.may_sleep());
        let writer = beside(model, |model| model.write_and_notify(1));
        let sleeps = model.read().is_some() && model.may_sleep();
        writer.join().unwrap();
        model.write_and_notify(2);
        assert!(!sleeps || model.is_readable());
    });
}

#[test]
fn a_writer_with_an_old_allowance_neither_overwrites_nor_overtakes() {
    check(4, |model| {
        let allowance = model.queue().allowance(usize::MAX);
        let other = beside(model, |model| (model.write(3).is_ok(), model.read()));
        let written = [1, 2].into_iter().take_while(|&number| {
            model.records[number].store(number as u64, Relaxed);
            model.queue().publish_within(&allowance, u64::MAX, number, number, |_| true).is_some()
        });
        let written = Vec::from_iter(written);
        let (has_written, first) = other.join().unwrap();
        let (others, own): (Vec<_>, Vec<_>) =
            first.into_iter().chain(model.read_all()).partition(|&number| number == 3);
        assert_eq!((own, others.len()), (written, usize::from(has_written)));
    });
}

#[test]
fn an_allowance_ends_before_the_ring_is_full() {
    check(2, |model| {
        let allowance = model.queue().allowance(usize::MAX);
        let other = beside(model, |model| model.write(2).is_ok());
        model.records[1].store(1, Relaxed);
        let has_written =
            model.queue().publish_within(&allowance, u64::MAX, 1, 1, |_| true).is_some();
        assert_ne!(has_written, other.join().unwrap());
        assert_eq!(model.read_all(), [if has_written { 1 } else { 2 }]);
    });
}
