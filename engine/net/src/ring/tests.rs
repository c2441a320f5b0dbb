use std::sync::mpsc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::*;

fn pair() -> (Writer, Reader) {
    let (rings, file) = Rings::<1>::create().unwrap();
    (Rings::<1>::open(file.as_fd()).unwrap().writer(0), rings.reader(0))
}

fn payload(number: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number.into());
    let longest = if number.is_multiple_of(16) { MAX_RECORD_BYTES } else { 200 };
    let mut bytes = vec![0; random.usize(..=longest)];
    random.fill(&mut bytes);
    bytes
}

#[test]
fn ends_that_sleep_lose_no_record_and_no_wake_up() {
    const RECORDS: u32 = 5000;
    const PATIENCE: Duration = Duration::from_secs(30);
    let (mut writer, mut reader) = pair();
    let ((wake_reader, reader_bell), (wake_writer, writer_bell)) =
        (mpsc::channel(), mpsc::channel());
    let ring = |bell: &mpsc::Sender<()>, wake| _ = (wake == Wake::Peer).then(|| bell.send(()));
    let writing = std::thread::spawn(move || {
        for number in 0..RECORDS {
            let bytes = payload(number);
            let (front, back) = bytes.split_at(bytes.len() / 3);
            while writer.push(number, &[front, back].map(IoSlice::new)).is_err() {
                ring(&wake_reader, writer.ask_for_room());
                writer_bell.recv_timeout(PATIENCE).unwrap();
            }
            ring(&wake_reader, writer.publish().unwrap());
        }
    });
    let (mut next, mut room) = (0, vec![0; MAX_RECORD_BYTES]);
    loop {
        reader.arm();
        let wake = reader.drain(&mut room, |tag, bytes| {
            assert_eq!((tag, bytes), (next, &*payload(next)));
            next += 1;
        });
        ring(&wake_writer, wake.unwrap());
        if next == RECORDS {
            break writing.join().unwrap();
        }
        reader_bell.recv_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn closing_takes_each_record_or_refuses_it() {
    let (mut writer, mut reader) = pair();
    let mut send = |tag| writer.push(tag, &[]).map(|()| writer.publish());
    assert_eq!(send(1), Ok(Ok(Wake::No)));
    reader.close();
    assert_eq!(send(2), Ok(Err(Closed)));
    let mut tags = Vec::new();
    assert_eq!(reader.drain(&mut [], |tag, _| tags.push(tag)), Ok(Wake::No));
    assert_eq!(tags, [1]);
}

#[test]
fn a_file_that_could_be_cut_short_is_refused() {
    let unsealed = memfd_create(c"rings", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&unsealed, Rings::<1>::FILE_BYTES as u64).unwrap();
    assert!(Rings::<1>::open(unsealed.as_fd()).is_err());
    assert!(Rings::<2>::open(Rings::<1>::create().unwrap().1.as_fd()).is_err());
}

#[test]
fn scribbling_harms_only_its_own_ring() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut byte = || if random.bool() { 0 } else { random.u8(..) };
        fuzz::rings(&(0..800).map(|_| byte()).collect::<Vec<_>>());
    }
}
