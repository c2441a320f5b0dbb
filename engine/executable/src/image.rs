//! A program in this process's memory.

use std::ops::Range;
use std::slice;

use elf::abi::{DT_GNU_HASH, DT_STRTAB, DT_SYMTAB, PF_R, PF_W, PF_X, PT_DYNAMIC, PT_LOAD, PT_TLS};
use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::file::Class::ELF64;
use elf::hash::GnuHashTable;
use elf::segment::{ProgramHeader, SegmentTable};
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;

const ENTRY_BYTES: usize = 56;

/// Every read is checked against the program's segments, so a wrong pointer in it is harmless.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// What the loader added to the file's addresses.
    bias: usize,
    table: &'a [u8],
}

impl<'a> Image<'a> {
    /// # Safety
    /// `table` must point at `count` program headers, whose segments are mapped as they say. None
    /// may change while a slice that this returns is in use.
    pub unsafe fn new(bias: usize, table: *const u8, count: usize) -> Self {
        // SAFETY: the caller's contract.
        Self { bias, table: unsafe { slice::from_raw_parts(table, count * ENTRY_BYTES) } }
    }

    /// Whether the word just below the thread pointer is the program's, and no library's.
    pub fn has_thread_word(&self) -> bool {
        self.segments(PT_TLS).any(|segment| segment.p_memsz >= 8)
    }

    pub fn lowest_address(&self) -> usize {
        self.segments(PT_LOAD).map(|segment| self.range(&segment).start).min().unwrap_or(0)
    }

    /// The segment at `address`, if it is code and nothing else.
    pub(crate) fn code_around(&self, address: usize) -> Option<Range<usize>> {
        let code = self.segments(PT_LOAD).filter(|segment| segment.p_flags == PF_R | PF_X);
        code.map(|segment| self.range(&segment)).find(|range| range.contains(&address))
    }

    /// From `address` to the end of what the file holds of its segment.
    pub(crate) fn bytes_from(&self, address: usize) -> Option<&'a [u8]> {
        let readable = self.segments(PT_LOAD).filter(|segment| segment.p_flags & PF_R != 0);
        let range = readable.map(|it| self.range(&it)).find(|range| range.contains(&address))?;
        // SAFETY: inside a readable segment, by the contract of `new`.
        Some(unsafe { slice::from_raw_parts(address as *const u8, range.end - address) })
    }

    /// The writable segments, last first: an earlier one holds only relocated constants.
    pub(crate) fn data(&self) -> impl Iterator<Item = &'a [u8]> {
        let table = SegmentTable::new(LittleEndian, ELF64, self.table);
        (0..table.len())
            .rev()
            .filter_map(move |index| table.get(index).ok())
            .filter(|segment| segment.p_type == PT_LOAD && segment.p_flags & PF_W != 0)
            .filter_map(|segment| self.bytes_from(self.range(&segment).start))
    }

    /// Whether the program defines this dynamic symbol. Unlike a failing `dlsym`, it calls no `malloc`.
    pub(crate) fn exports(&self, name: &[u8]) -> bool {
        let find = || {
            let dynamic = self.range(&self.segments(PT_DYNAMIC).next()?);
            let entries = self.bytes_from(dynamic.start)?.get(..dynamic.len())?;
            let entries = DynamicTable::new(LittleEndian, ELF64, entries);
            // The loader has added the bias to these.
            let table =
                |tag| self.bytes_from(entries.iter().find(|it| it.d_tag == tag)?.d_ptr() as usize);
            let symbols = SymbolTable::new(LittleEndian, ELF64, table(DT_SYMTAB)?);
            let hashes = GnuHashTable::new(LittleEndian, ELF64, table(DT_GNU_HASH)?).ok()?;
            hashes.find(name, &symbols, &StringTable::new(table(DT_STRTAB)?)).ok()?
        };
        find().is_some_and(|(_, symbol)| !symbol.is_undefined())
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = ProgramHeader> + use<'a> {
        let table = SegmentTable::new(LittleEndian, ELF64, self.table);
        table.into_iter().filter(move |segment| segment.p_type == kind)
    }

    fn range(&self, segment: &ProgramHeader) -> Range<usize> {
        let start = self.bias.wrapping_add(segment.p_vaddr as usize);
        start..start.saturating_add(segment.p_filesz as usize)
    }
}
