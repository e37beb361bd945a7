//! Frames: finding their ends in a stream, decoding them, and encoding them.

use crate::fields::{FieldError, FieldWriter, FromFields, ToFields};
use crate::header::{Parsed, binary, json};
use crate::reader::{Reader, Truncated};

/// The largest frame, length prefix included, that Java sends or accepts.
pub const MAX_FRAME_BYTES: usize = 16 << 20;
/// Room for the largest properties with every byte escaped.
pub const MAX_HEADER_BYTES: usize = 256 << 10;
pub const MAX_FIELDS: usize = 64;
/// The `MQVersion` ordinal that we report: 5.5.1.
pub const VERSION: i32 = 515;

const PREFIX_BYTES: usize = 8;
const RESPONSE_FLAG: i32 = 1;
const ONEWAY_FLAG: i32 = 2;

/// The peer is not speaking the protocol. Nothing later on the connection can be trusted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is outside the limits of {PREFIX_BYTES} to {MAX_FRAME_BYTES}")]
    FrameSize(usize),
    #[error("a header of {0} bytes is longer than its frame, or than {MAX_HEADER_BYTES}")]
    HeaderSize(usize),
    #[error("header format {0} is neither JSON (0) nor binary (1)")]
    UnknownFormat(u8),
    #[error("the header has more than {MAX_FIELDS} fields")]
    TooManyFields,
    #[error("bad JSON header: expected {expected} at byte {at}")]
    Json { expected: &'static str, at: usize },
    #[error("bad binary header: {0}")]
    Binary(#[from] Truncated),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Json = 0,
    Binary = 1,
}

/// The part of a header that every frame has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Head {
    pub format: Format,
    pub code: i32,
    pub version: i32,
    pub opaque: i32,
    pub flag: i32,
}

impl Head {
    pub fn request(format: Format, code: i32, opaque: i32) -> Self {
        Self { format, code, version: VERSION, opaque, flag: 0 }
    }

    pub fn oneway(self) -> Self {
        Self { flag: self.flag | ONEWAY_FLAG, ..self }
    }

    /// The head of a reply to this request, in its format: the C++ client reads only JSON.
    pub fn reply(self, code: i32) -> Self {
        Self { code, version: VERSION, flag: RESPONSE_FLAG, ..self }
    }

    pub fn is_response(self) -> bool {
        self.flag & RESPONSE_FLAG != 0
    }

    pub fn is_oneway(self) -> bool {
        self.flag & ONEWAY_FLAG != 0
    }

    /// Appends a frame up to its body. The caller sends `body_len` bytes next.
    #[inline]
    pub fn encode_header(self, out: &mut Vec<u8>, remark: &str, fields: &impl ToFields, body_len: usize) {
        let start = out.len();
        out.extend_from_slice(&[0; PREFIX_BYTES]);
        let write_fields = |out: &mut Vec<u8>| fields.to_fields(&mut FieldWriter::new(out, self.format));
        match self.format {
            Format::Json => json::encode(out, self, remark, write_fields),
            Format::Binary => binary::encode(out, self, remark, write_fields),
        }
        let header_len = out.len() - start - PREFIX_BYTES;
        let length = (4 + header_len + body_len) as u64;
        let prefix = length << 32 | (self.format as u64) << 24 | header_len as u64;
        out[start..start + PREFIX_BYTES].copy_from_slice(&prefix.to_be_bytes());
    }

    /// Appends a whole frame without a remark.
    #[inline]
    pub fn encode(self, out: &mut Vec<u8>, fields: &impl ToFields, body: &[u8]) {
        self.encode_header(out, "", fields, body.len());
        out.extend_from_slice(body);
    }
}

/// The size of the frame that starts `input`, once its first four bytes have arrived.
#[inline]
pub fn frame_len(input: &[u8]) -> Result<Option<usize>, FrameError> {
    let Some(length) = input.first_chunk() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize + 4 {
        len @ PREFIX_BYTES..=MAX_FRAME_BYTES => Ok(Some(len)),
        len => Err(FrameError::FrameSize(len)),
    }
}

/// The frame that starts `input`, once all of it has arrived.
#[inline]
pub fn first_frame(input: &[u8]) -> Result<Option<&[u8]>, FrameError> {
    Ok(frame_len(input)?.and_then(|len| input.get(..len)))
}

/// Decodes frames, reusing its scratch space so that none of them allocates.
#[derive(Debug, Default)]
pub struct Decoder {
    parsed: Parsed,
}

impl Decoder {
    /// Decodes one whole frame, as [`first_frame`] returns it.
    pub fn decode<'a>(&'a mut self, frame: &'a [u8]) -> Result<Command<'a>, FrameError> {
        let prefix = Reader::new(frame).u64().map_err(|_| FrameError::FrameSize(frame.len()))?;
        let header_len = prefix as usize & 0xff_ffff;
        let (header, body) = frame[PREFIX_BYTES..]
            .split_at_checked(header_len)
            .filter(|_| header_len <= MAX_HEADER_BYTES)
            .ok_or(FrameError::HeaderSize(header_len))?;
        self.parsed.clear();
        let head = match (prefix >> 24) as u8 {
            0 => json::decode(header, &mut self.parsed)?,
            1 => binary::decode(header, &mut self.parsed)?,
            other => return Err(FrameError::UnknownFormat(other)),
        };
        Ok(Command { head, body, header, parsed: &self.parsed })
    }
}

/// A decoded request or reply.
#[derive(Debug, Clone, Copy)]
pub struct Command<'a> {
    pub head: Head,
    pub body: &'a [u8],
    header: &'a [u8],
    parsed: &'a Parsed,
}

impl<'a> Command<'a> {
    pub fn remark(&self) -> std::borrow::Cow<'a, str> {
        String::from_utf8_lossy(self.parsed.text(self.header, self.parsed.remark))
    }

    /// The header's fields as they arrived, unescaped.
    #[inline]
    pub fn raw_fields(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let Self { header, parsed, .. } = *self;
        parsed.fields.iter().map(move |&(key, value)| (parsed.text(header, key), parsed.text(header, value)))
    }

    /// The sender's language, as Java names it. Few requests need it, so the decoder passes over it.
    pub fn language(&self) -> &'static str {
        let named = match self.head.format {
            Format::Json => json::language(self.header),
            Format::Binary => binary::language(self.header),
        };
        named.unwrap_or("OTHER")
    }

    pub fn raw_field(&self, key: &str) -> Option<&'a [u8]> {
        self.raw_fields().find(|(found, _)| *found == key.as_bytes()).map(|(_, value)| value)
    }

    #[inline(always)]
    pub fn fields<T: FromFields<'a>>(&self) -> Result<T, FieldError> {
        T::from_fields(self.raw_fields())
    }
}

#[cfg(test)]
mod tests;
