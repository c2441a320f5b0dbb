//! The table by which Go's runtime names functions in tracebacks. Stripping leaves it in place.

use std::ops::Range;

use crate::Image;

/// Words of the runtime's `moduledata`. A slice is its address, its length and its capacity.
const HEADER: usize = 0;
const NAMES: usize = 1;
const RECORDS: usize = 13;
const ENTRIES: usize = 16;
const TEXT: usize = 22;
/// The names follow the header closely, which rules out nearly every place in one subtraction.
const HEADER_BYTES: Range<usize> = 64..129;
/// The format's number up to Go 1.19 and after it, then the sizes of an instruction and a pointer.
const MAGICS: [&[u8]; 2] = [b"\xf0\xff\xff\xff\0\0\x01\x08", b"\xf1\xff\xff\xff\0\0\x01\x08"];

pub struct Table<'a> {
    text: usize,
    /// For each function, and for the end of the last: the offsets of its code and of its record.
    entries: &'a [[u8; 8]],
    /// A record starts with the offsets of the code and of the name.
    records: &'a [u8],
    names: &'a [u8],
}

pub struct Function<'a> {
    /// The name, a zero byte, and then other names.
    names: &'a [u8],
    pub code: Range<usize>,
}

impl Function<'_> {
    pub fn is(&self, name: &str) -> bool {
        self.names.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }
}

impl<'a> Table<'a> {
    pub fn find(image: &Image<'a>) -> Option<Self> {
        image.data().find_map(|data| {
            let words = data.get(data.as_ptr().align_offset(8)..)?.as_chunks().0;
            words.windows(TEXT + 1).find_map(|module| Self::read(image, module))
        })
    }

    #[inline]
    fn read(image: &Image<'a>, module: &[[u8; 8]]) -> Option<Self> {
        let word = |index: usize| usize::from_le_bytes(module[index]);
        HEADER_BYTES.contains(&word(NAMES).wrapping_sub(word(HEADER))).then_some(())?;
        let header = image.bytes_from(word(HEADER))?;
        MAGICS.iter().any(|magic| header.starts_with(magic)).then_some(())?;
        let slice = |index| Some((image.bytes_from(word(index))?, word(index + 1)));
        let bytes = |index| slice(index).and_then(|(bytes, length)| bytes.get(..length));
        let (entries, count) = slice(ENTRIES)?;
        Some(Self {
            text: word(TEXT),
            entries: entries.as_chunks().0.get(..count)?,
            records: bytes(RECORDS)?,
            names: bytes(NAMES)?,
        })
    }

    /// In the order of their addresses.
    pub fn functions(&self) -> impl Iterator<Item = Function<'a>> {
        let field = |bytes: &[u8], index: usize| {
            bytes.as_chunks().0.get(index).map(|&field| u32::from_le_bytes(field) as usize)
        };
        self.entries.windows(2).filter_map(move |pair| {
            let record = self.records.get(field(&pair[0], 1)?..)?;
            let address = |entry: &[u8]| self.text.checked_add(field(entry, 0)?);
            Some(Function {
                names: self.names.get(field(record, 1)?..)?,
                code: address(&pair[0])?..address(&pair[1])?,
            })
        })
    }
}
