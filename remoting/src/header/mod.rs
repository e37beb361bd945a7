//! The two header formats. Both decode to the same flat list of fields.

pub(crate) mod binary;
pub(crate) mod json;

use crate::frame::{FrameError, MAX_FIELDS};

/// Where a text is. Offsets below the header's length are in the header; the rest continue into
/// [`Parsed::unescaped`].
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    #[inline]
    fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Parsed {
    pub fields: Vec<(Span, Span)>,
    pub remark: Span,
    unescaped: Vec<u8>,
}

impl Parsed {
    pub fn clear(&mut self) {
        self.fields.clear();
        self.unescaped.clear();
        self.remark = Span::default();
    }

    #[inline(always)]
    pub fn text<'a>(&'a self, header: &'a [u8], span: Span) -> &'a [u8] {
        let (start, end) = (span.start as usize, span.end as usize);
        header.get(start..end).unwrap_or_else(|| &self.unescaped[start - header.len()..end - header.len()])
    }

    #[inline(always)]
    fn push(&mut self, key: Span, value: Span) -> Result<(), FrameError> {
        if self.fields.len() == MAX_FIELDS {
            return Err(FrameError::TooManyFields);
        }
        self.fields.push((key, value));
        Ok(())
    }
}
