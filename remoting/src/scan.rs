//! Byte searches, a word at a time. Header strings are too short to repay `memchr`'s set-up.

const ONES: u64 = u64::from_ne_bytes([0x01; 8]);
const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);

/// Marks bytes below `limit`. Only the lowest mark is exact, as a borrow spills upwards.
#[inline]
fn below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(limit)) & !word & HIGH_BITS
}

#[inline]
fn equal(word: u64, byte: u8) -> u64 {
    below(word ^ (ONES * u64::from(byte)), 1)
}

#[inline]
fn first_marked(bytes: &[u8], mark: impl Fn(u64) -> u64) -> Option<usize> {
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let marks = mark(u64::from_le_bytes(*word));
        if marks != 0 {
            return Some(index * 8 + marks.trailing_zeros() as usize / 8);
        }
    }
    tail.iter().position(|&byte| mark(byte.into()) & 0x80 != 0).map(|at| words.len() * 8 + at)
}

#[inline]
pub(crate) fn find(bytes: &[u8], byte: u8) -> Option<usize> {
    first_marked(bytes, |word| equal(word, byte))
}

#[inline]
pub(crate) fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    first_marked(bytes, |word| equal(word, b'"') | equal(word, b'\\'))
}

/// The first byte that a JSON string cannot hold as it is.
#[inline]
pub(crate) fn needs_escape(bytes: &[u8]) -> Option<usize> {
    first_marked(bytes, |word| equal(word, b'"') | equal(word, b'\\') | below(word, 0x20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_at_every_position_agrees_with_a_plain_search() {
        for filler in [b'a', b'#', 0x20, 0xff] {
            for byte in 0..=255 {
                for at in 0..19 {
                    let mut text = [filler; 19];
                    text[at] = byte;
                    let expected = |wanted: fn(u8) -> bool| text.iter().position(|&b| wanted(b));
                    assert_eq!(find(&text, 2), expected(|b| b == 2));
                    assert_eq!(quote_or_backslash(&text), expected(|b| b == b'"' || b == b'\\'));
                    assert_eq!(needs_escape(&text), expected(|b| b == b'"' || b == b'\\' || b < 0x20));
                }
            }
        }
    }
}
