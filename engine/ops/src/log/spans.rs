//! The spans that a thread is in, as the text that begins its log lines.
//!
//! Keelgram enters each span as it makes it, and leaves them in reverse order. So a span's id can be
//! the length of the text before it, and nothing is allocated or shared between threads.

use std::cell::Cell;

use tracing::span::Id;

const MAX_BYTES: usize = 160;

thread_local! {
    static TEXT: Cell<([u8; MAX_BYTES], usize)> = const { Cell::new(([0; MAX_BYTES], 0)) };
}

/// A span that does not fit is left out.
pub(super) fn push(span: &str) -> Id {
    let (mut text, length) = TEXT.get();
    if let Some(room) = text[length..].get_mut(..span.len()) {
        room.copy_from_slice(span.as_bytes());
        TEXT.set((text, length + span.len()));
    }
    Id::from_u64(length as u64 + 1)
}

pub(super) fn pop(id: &Id) {
    let (text, length) = TEXT.get();
    TEXT.set((text, length.min(id.into_u64() as usize - 1)));
}

pub(super) fn current() -> String {
    let (text, length) = TEXT.get();
    String::from_utf8_lossy(&text[..length]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_nest_and_one_too_long_is_left_out() {
        let outer = push("a: ");
        let (long, inner) = (push(&"x".repeat(MAX_BYTES)), push("b: "));
        assert_eq!(current(), "a: b: ");
        [inner, long].iter().for_each(pop);
        assert_eq!(current(), "a: ");
        pop(&outer);
        assert_eq!(current(), "");
    }
}
