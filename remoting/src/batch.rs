//! The body of a batch send.
//!
//! ```text
//! entry:  i32 size | i32 magic (0) | i32 crc (0) | i32 flag | i32 length, body | i16 length, properties
//! ```

use bytes::BufMut;

use crate::reader::{Reader, Truncated};

const FIXED_BYTES: usize = 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry<'a> {
    pub flag: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

impl<'a> Entry<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32((FIXED_BYTES + self.body.len() + self.properties.len()) as u32);
        out.put_u64(0);
        out.put_i32(self.flag);
        out.put_u32(self.body.len() as u32);
        out.put_slice(self.body);
        out.put_u16(self.properties.len() as u16);
        out.put_slice(self.properties);
    }

    #[inline]
    fn decode(reader: &mut Reader<'a>) -> Result<Self, Truncated> {
        // Java walks the fields and ignores the size, the magic and the CRC.
        reader.bytes(12)?;
        Ok(Self { flag: reader.i32()?, body: reader.bytes32()?, properties: reader.bytes16()? })
    }
}

/// The entries of a batch. An error is the last item.
#[inline]
pub fn entries(body: &[u8]) -> impl Iterator<Item = Result<Entry<'_>, Truncated>> {
    Reader::new(body).items(Entry::decode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_round_trip_and_a_cut_anywhere_inside_one_is_an_error() {
        let entry = Entry { flag: 7, body: b"body", properties: b"TAGS\x01a" };
        let mut body = Vec::new();
        entry.encode(&mut body);
        let first_len = body.len();
        entry.encode(&mut body);
        assert_eq!(entries(&body).collect::<Vec<_>>(), [Ok(entry), Ok(entry)]);
        for len in first_len + 1..body.len() {
            assert!(matches!(entries(&body[..len]).collect::<Vec<_>>()[..], [Ok(_), Err(_)]));
        }
    }
}
