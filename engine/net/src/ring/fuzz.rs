//! A peer that scribbles on rings while both of their ends are in use.

use std::io::IoSlice;

use super::{HEADER_BYTES, MAX_RECORD_BYTES, PAGE_BYTES, RING_BYTES, Rings, WORD_SPACING};

/// Each eight bytes of `script` are one step. No step may panic or run on, and the ring that is left
/// alone must carry its records unchanged.
pub fn rings(script: &[u8]) {
    let (rings, file) = Rings::<2>::create().unwrap();
    assert!(rustix::fs::ftruncate(&file, 0).is_err(), "the file can shrink");
    let (mut writer, mut reader) = (rings.writer(0), rings.reader(0));
    let (mut honest_writer, mut honest_reader) = (rings.writer(1), rings.reader(1));
    let mut room = vec![0; MAX_RECORD_BYTES];
    for step in script.as_chunks::<8>().0 {
        let [action, low, high, value @ ..] = *step;
        let number = usize::from(u16::from_le_bytes([low, high]));
        let scribble = |offset: usize| rings.0.mapping.write(offset, &value);
        match action % 10 {
            0 => _ = writer.push(0, &[IoSlice::new(&room[..number])]),
            1 => _ = writer.publish(),
            2 => _ = writer.ask_for_room(),
            3 => reader.arm(),
            4 if number == 0 => reader.close(),
            4 | 5 => {
                let mut bytes = 0;
                let _ = reader.drain(&mut room, |_, record| bytes += HEADER_BYTES + record.len());
                assert!(bytes <= RING_BYTES, "one drain took {bytes} bytes");
            }
            6 => scribble(number % 4),
            7 => scribble(WORD_SPACING + number % 4),
            8 => scribble(PAGE_BYTES + reader.head as usize % RING_BYTES + number % 4),
            _ => scribble(PAGE_BYTES + (number * 4).min(RING_BYTES - value.len())),
        }
        honest_writer.push(action.into(), &[IoSlice::new(step)]).unwrap();
        let _ = honest_writer.publish().unwrap();
        let mut got = Vec::new();
        let _ = honest_reader.drain(&mut room, |tag, it| got.push((tag, it.to_vec()))).unwrap();
        assert_eq!(got, [(action.into(), step.to_vec())]);
    }
}
