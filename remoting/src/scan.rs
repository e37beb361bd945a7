//! Byte searches, 16 at a time and inlined. Header strings are too short to repay a call to `memchr`.

use wide::u8x16;

#[inline(always)]
fn first_marked(bytes: &[u8], mark: impl Fn(u8x16) -> u8x16) -> Option<usize> {
    let marks_of = |chunk: [u8; 16]| mark(chunk.into()).to_bitmask();
    let mut at = 0;
    while let Some(chunk) = bytes[at..].first_chunk() {
        match marks_of(*chunk) {
            0 => at += 16,
            marks => return Some(at + marks.trailing_zeros() as usize),
        }
    }
    let left = bytes.len() - at;
    let marks = match bytes.last_chunk() {
        Some(last) => marks_of(*last) >> (16 - left),
        None => marks_of(padded(bytes)),
    };
    Some(marks.trailing_zeros() as usize).filter(|&first| first < left).map(|first| at + first)
}

/// Up to 15 bytes and then zeros. Two overlapping loads cost less than a copy of unknown length.
#[inline(always)]
fn padded(bytes: &[u8]) -> [u8; 16] {
    #[inline(always)]
    fn ends<const N: usize>(bytes: &[u8]) -> Option<u128> {
        let widen = |end: &[u8; N]| {
            let mut wide = [0; 16];
            wide[..N].copy_from_slice(end);
            u128::from_le_bytes(wide)
        };
        Some(widen(bytes.first_chunk()?) | widen(bytes.last_chunk()?) << (8 * (bytes.len() - N)))
    }
    let short = || ends::<2>(bytes).or_else(|| ends::<1>(bytes));
    ends::<8>(bytes).or_else(|| ends::<4>(bytes)).or_else(short).unwrap_or(0).to_le_bytes()
}

#[inline(always)]
fn equal(chunk: u8x16, byte: u8) -> u8x16 {
    chunk.simd_eq(u8x16::splat(byte))
}

#[inline(always)]
pub(crate) fn find(bytes: &[u8], byte: u8) -> Option<usize> {
    first_marked(bytes, |chunk| equal(chunk, byte))
}

#[inline(always)]
pub(crate) fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    first_marked(bytes, |chunk| equal(chunk, b'"') | equal(chunk, b'\\'))
}

/// The first byte that a JSON string cannot hold as it is.
#[inline(always)]
pub(crate) fn needs_escape(bytes: &[u8]) -> Option<usize> {
    let is_control = |chunk: u8x16| equal(chunk & u8x16::splat(0xe0), 0);
    first_marked(bytes, |chunk| equal(chunk, b'"') | equal(chunk, b'\\') | is_control(chunk))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_at_every_position_agrees_with_a_plain_search() {
        for filler in [b'a', b'#', 0x20, 0xff] {
            for byte in 0..=255 {
                for (len, at) in (0..36).flat_map(|len| (0..=len).map(move |at| (len, at))) {
                    let mut text = vec![filler; len];
                    text.iter_mut().skip(at).step_by(3).for_each(|place| *place = byte);
                    let expected = |wanted: fn(u8) -> bool| text.iter().position(|&b| wanted(b));
                    assert_eq!(find(&text, 2), expected(|b| b == 2));
                    assert_eq!(quote_or_backslash(&text), expected(|b| b == b'"' || b == b'\\'));
                    assert_eq!(needs_escape(&text), expected(|b| b == b'"' || b == b'\\' || b < 0x20));
                }
            }
        }
    }
}
